"""Generates text with a released MoE model, and compares moe_cpu with stock transformers.

All models take turns in one process. Each figure is the median of several rounds.
"""

import argparse
import functools
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import moe_cpu.transformers
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PREFILL, DECODE, SCORED = 256, 32, 512
TEXT = Path(__file__).with_name("sample.txt")


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def speeds(model: Any, tokens: torch.Tensor) -> tuple[float, float]:
    """Tokens a second in decoding and in prefill."""
    prefill = seconds(lambda: model(tokens[:, :PREFILL], logits_to_keep=1))
    steps = {"min_new_tokens": DECODE, "max_new_tokens": DECODE, "do_sample": False}
    decode = seconds(lambda: model.generate(tokens[:, :1], attention_mask=torch.ones(1, 1), **steps))
    return DECODE / decode, PREFILL / prefill


def weight_bytes(model: Any) -> int:
    dense = sum(getattr(it, "packed", it).nbytes for it in model.parameters())
    return int(dense + sum(getattr(it, "nbytes", 0) for it in model.modules()))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--isa", default="auto")
    parser.add_argument("--quantize", nargs="*", default=[], choices=["int8", "int4"], help="also compare these")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    stock = AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.bfloat16, experts_implementation="grouped_mm"
    )
    load = functools.partial(moe_cpu.transformers.load, arguments.model, isa=arguments.isa)
    models = {"grouped_mm": stock, "experts only": load(dense="torch"), "moe_cpu": load()}
    models |= {f"moe_cpu {it}": load(quantize=it, quantize_dense=it) for it in arguments.quantize}

    chat = [{"role": "user", "content": "In two sentences, what is a mixture of experts?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    answer = models["moe_cpu"].generate(**prompt, max_new_tokens=80, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    print(tokenizer.decode(answer, skip_special_tokens=True), end="\n\n")

    tokens = tokenizer(TEXT.read_text(), return_tensors="pt").input_ids[:, :SCORED]
    losses = {name: float(model(tokens, labels=tokens).loss) for name, model in models.items()}
    rounds = [{name: speeds(model, tokens) for name, model in models.items()} for _ in range(arguments.rounds)]
    medians = {name: [statistics.median(one[name][phase] for one in rounds) for phase in (0, 1)] for name in models}
    print(f"{'':13} {'decode tokens/s':>16} {'prefill tokens/s':>17} {'loss':>7} {'perplexity':>11} {'GiB':>6}")
    for (name, model), loss in zip(models.items(), losses.values(), strict=True):
        decode, prefill = (
            f"{own:.1f} ({own / base:.2f}x)" for own, base in zip(medians[name], medians["grouped_mm"], strict=True)
        )
        size = weight_bytes(model) / 2**30
        print(f"{name:13} {decode:>16} {prefill:>17} {loss:7.3f} {math.exp(loss):11.3f} {size:6.2f}")
    if not abs(losses["moe_cpu"] - losses["grouped_mm"]) <= 0.02:
        raise SystemExit("the losses differ by more than 0.02")


if __name__ == "__main__":
    main()
