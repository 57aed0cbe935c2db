"""Trains and runs a LoRA on attention and experts, through `load` and through stock transformers.

Both start from the same adapter and see the same batches, and they take turns.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import moe_cpu.transformers
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

# Together they have twenty batches of 128 tokens.
TEXTS = [Path(__file__).parents[1] / name for name in ("examples/sample.txt", "LICENSE-APACHE")]
TARGETS = {
    "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}


def adapted(model: Any) -> Any:
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM", **TARGETS))


def train(models: dict[str, Any], batches: list[torch.Tensor]) -> None:
    trained = {name: [it for it in model.train().parameters() if it.requires_grad] for name, model in models.items()}
    optimizers = {name: torch.optim.AdamW(parameters, lr=2e-4) for name, parameters in trained.items()}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    gaps = []
    for step, batch in enumerate(batches):
        losses = {}
        for name, model in models.items():
            start = time.perf_counter()
            loss = model(input_ids=batch, labels=batch).loss
            loss.backward()
            optimizers[name].step()
            optimizers[name].zero_grad()
            seconds[name].append(time.perf_counter() - start)
            losses[name] = loss.item()
        gaps.append(abs(losses["ours"] / losses["stock"] - 1))
        print(f"step {step:2}: loss {losses['ours']:.4f}, and stock's {losses['stock']:.4f}", flush=True)
    ours, stock = (statistics.median(seconds[name]) for name in ("ours", "stock"))
    print(f"training: {ours:.2f} s a step, and stock {stock:.2f}; the losses differ by at most {max(gaps):.2%}")


@torch.no_grad()
def run(models: dict[str, Any], tokens: torch.Tensor) -> None:
    """Both get the adapter that stock has trained."""
    adapter = {name: it for name, it in models["stock"].named_parameters() if it.requires_grad}
    models["ours"].load_state_dict(adapter, strict=False)
    for name, model in models.items():
        loss = model.eval()(input_ids=tokens, labels=tokens).loss
        start = time.perf_counter()
        model.generate(input_ids=tokens[:, :4], max_new_tokens=8, min_new_tokens=8, do_sample=False)
        print(f"{name}: loss {loss:.4f}, {8 / (time.perf_counter() - start):.1f} tokens a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=128, help="in each step")
    parser.add_argument("--quantize", choices=["int8", "int4"], help="our experts")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    arguments = parser.parse_args()
    text = "".join(it.read_text() for it in TEXTS)
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt").input_ids
    models = {
        "ours": adapted(moe_cpu.transformers.load(arguments.model, dtype=arguments.dtype, quantize=arguments.quantize)),
        "stock": adapted(AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)),
    }
    batches = tokens.split(arguments.tokens, 1)[:-1]
    train(models, [batches[step % len(batches)] for step in range(arguments.steps)])
    run(models, tokens[:, :512])


if __name__ == "__main__":
    main()
