"""`load(device="cuda")` beside accelerate's offloading, on generated weights of Qwen3-30B's layer shape."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import moe_cpu.transformers
import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

PROMPT, NEW_TOKENS, CHECKED_TOKENS = 512, 8, 128
# With a skew, the embeddings have this mean, as a share of their deviation. Routers prefer some experts by it.
SHARED_MEAN = 0.3


def save_model(folder: str, layers: int, skew: float) -> None:
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    config = Qwen3MoeConfig(num_hidden_layers=layers, norm_topk_prob=True, **sizes, **heads)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Tokens then differ enough to go to all experts, as in a trained model.
    deviation = 2 if skew else 0.2
    model.get_input_embeddings().weight.normal_(mean=SHARED_MEAN * deviation * bool(skew), std=deviation)
    for router in (layer.mlp.gate.weight for layer in model.model.layers if skew):
        hidden = config.hidden_size
        router.normal_(std=hidden**-0.5)
        offsets = 0.6 * skew * torch.randn_like(router[:, :1])
        router += offsets / (SHARED_MEAN * hidden) - router.mean(1, keepdim=True)
    model.save_pretrained(folder)


def with_accelerate(folder: str, outline: Any) -> Any:
    """The routed experts are on the CPU, and all other weights on the GPU."""
    owners = {name.rpartition(".")[0] for name, _ in [*outline.named_parameters(), *outline.named_buffers()]}
    places = {name: "cpu" if name.endswith(".experts") else 0 for name in owners}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map=places, use_kernels=False)


def seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def prompt_speed(model: Any, tokens: torch.Tensor) -> float:
    return tokens.numel() / seconds(lambda: model(tokens, logits_to_keep=1))


def decode_speed(model: Any, tokens: torch.Tensor) -> float:
    """Each token is read back before the next starts, as in `generate`."""
    cache = model(tokens[:, :16]).cache
    steps = tokens[:, 16 : 16 + NEW_TOKENS].split(1, 1)
    return NEW_TOKENS / seconds(lambda: [int(model(it, cache=cache).logits.argmax()) for it in steps])


def in_turns(models: dict[str, Any], speed: Callable[[Any], float], rounds: int) -> dict[str, float]:
    """The first round only warms up."""
    speeds = [{name: speed(model) for name, model in models.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(it[name] for it in speeds[1:]) for name in models}


def logits(model: Any, tokens: torch.Tensor, decoded: int) -> list[torch.Tensor]:
    """Of a prompt, and of its last tokens as they are decoded one by one."""
    cache = model(tokens[:, :-decoded]).cache
    steps = [model(it, cache=cache).logits for it in tokens[:, -decoded:].split(1, 1)]
    return [model(tokens).logits.float(), torch.cat(steps, 1).float()]


def error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found - expected).norm() / expected.norm())


def check(models: dict[str, Any], tokens: torch.Tensor, expected: list[torch.Tensor]) -> None:
    errors = {name: list(map(error, logits(it, tokens, CHECKED_TOKENS), expected)) for name, it in models.items()}
    for name, own in errors.items():
        print(f"{name}: error against F32 {own[0]:.2e} in the prompt, {own[1]:.2e} in decoding")
        if not all(it <= 2 * bound for it, bound in zip(own, errors["all on the GPU"], strict=True)):
            raise SystemExit("that is over twice the error of the model on the GPU")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--skew", type=float, default=0, help="at 1, a tenth of the experts get a third of the tokens")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    tokens = torch.randint(100_000, (1, 16 * PROMPT), device="cuda")
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, arguments.layers, arguments.skew)
        stock = partial(AutoModelForCausalLM.from_pretrained, folder, device_map="cuda", use_kernels=False)
        expected = logits(stock(dtype=torch.float32), tokens[:, :PROMPT], CHECKED_TOKENS)
        load = partial(moe_cpu.transformers.load, folder, device="cuda", threads=arguments.threads)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        models = {"ours": load()}
        peak, packed = torch.cuda.max_memory_allocated() - before, models["ours"].model.layers[0].mlp.experts
        print(f"{torch.cuda.get_device_name()}; each layer's experts: {packed}")
        print(f"loading took at most {peak / 2**30:.2f} GiB of the GPU")
        models["ours, half of the experts on the GPU"] = load(gpu_experts_gib=arguments.layers * 9 / 16)
        sides = {"default": models["ours"], "CPU": load(gpu_prompt_tokens=0), "GPU": load(gpu_prompt_tokens=2)}
        models["all on the GPU"] = stock(dtype=torch.bfloat16)
        check(models | {"ours, weights sent": sides["GPU"]}, tokens[:, :PROMPT], expected)
        models["accelerate"] = with_accelerate(folder, models["all on the GPU"])
        for phase, speed in {"decoding": decode_speed, "prompt": prompt_speed}.items():
            speeds = in_turns(models, partial(speed, tokens=tokens[:, :PROMPT]), arguments.rounds)
            for name, rate in speeds.items():
                print(f"{phase}, {name}: {rate:.1f} tokens/s, {rate / speeds['accelerate']:.1f} times accelerate")
        for length in 256, 512, 1024, 2048, 4096, 8192:
            # A real model has measured both sides within one prompt.
            for _ in range(-(-14 // arguments.layers)):
                prompt_speed(sides["default"], tokens[:, :length])
            speeds = in_turns(sides, partial(prompt_speed, tokens=tokens[:, :length]), arguments.rounds)
            print(f"prompt of {length}, tokens/s:", {name: round(own) for name, own in speeds.items()}, flush=True)


if __name__ == "__main__":
    main()
