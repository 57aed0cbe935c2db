"""Times float experts that run in place under PyTorch, beside the same weights packed.

The calls take turns, and each goes through so many layers that its weights come from DRAM.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import moe_cpu
import moe_cpu.transformers
import torch
from transformers import AutoConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

# Experts, experts for a token, hidden size and width.
SHAPES = {
    "granite": (32, 8, 1024, 512),
    "qwen3": (128, 8, 2048, 768),
    "mixtral": (8, 2, 4096, 3584),
    "gpt-oss": (32, 4, 2880, 2880),
}
LEAST_BYTES = 600 << 20
Call = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def layer(name: str, dtype: torch.dtype) -> dict[str, Call]:
    """The calls for one layer of random weights."""
    experts, top_k, hidden, width = SHAPES[name]
    is_oss = name == "gpt-oss"
    sizes = {"hidden_size": hidden, "intermediate_size": width, "moe_intermediate_size": width}
    counts = {"num_local_experts": experts, "num_experts": experts, "experts_implementation": "moe_cpu"}
    config = AutoConfig.for_model("gpt_oss" if is_oss else "qwen3_moe", **sizes, **counts)
    with torch.device("meta"):
        module: Any = (GptOssExperts if is_oss else Qwen3MoeExperts)(config).to(dtype)
    for parameter in module.to_empty(device="cpu").parameters():
        parameter.copy_(torch.randn(parameter.shape[1:]) / hidden**0.5)
    # `fused_moe` takes its weights with the inputs first.
    first, down = (it if is_oss else it.mT.contiguous() for it in (module.gate_up_proj, module.down_proj))
    of_first, of_down = (module.gate_up_proj_bias, module.down_proj_bias) if is_oss else (None, None)
    activation = "swigluoai" if is_oss else "silu"
    packed = moe_cpu.Experts(
        gate_up=moe_cpu.Projection(first, bias=of_first),
        down=moe_cpu.Projection(down, bias=of_down),
        layout="EKN",
        order="interleaved" if is_oss else "halves",
        hidden_size=hidden,
        intermediate_size=width,
        top_k=top_k,
        activation=activation,
    )

    def fused(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Any:
        tensors = first, None, of_first, down, None, of_down
        return moe_cpu.fused_moe(x, *tensors, weights, ids, top_k, activation, experts)

    return {"packed": packed, "experts_implementation": module, "fused_moe": fused}


def seconds_for_each(calls: list[Call], batches: list[tuple[torch.Tensor, ...]]) -> float:
    start = time.perf_counter()
    for index, batch in enumerate(batches):
        calls[index % len(calls)](*batch)
    return (time.perf_counter() - start) / len(batches)


def compare(layers: list[dict[str, Call]], shape: str, dtype: torch.dtype, tokens: int, rounds: int) -> str:
    experts, top_k, hidden, _ = SHAPES[shape]

    def batch() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        weights, ids = torch.rand(tokens, experts).topk(top_k)
        return torch.randn(tokens, hidden).to(dtype), ids, weights.softmax(-1)

    first = batch()
    expected = layers[0]["packed"](*first).double()
    for name, call in layers[0].items():
        if (error := float((call(*first) - expected).norm() / expected.norm())) > 1e-2:
            raise SystemExit(f"{name} is {error:.2g} away from the packed weights' result")
    times: dict[str, list[float]] = {name: [] for name in layers[0]}
    for _ in range(rounds):
        timer = partial(seconds_for_each, batches=[batch() for _ in range(len(layers) * max(1, 16 // tokens))])
        for name, own in times.items():
            own.append(timer([it[name] for it in layers]))
    packed = times.pop("packed")
    shares = (statistics.median(a / b for a, b in zip(packed, own, strict=True)) for own in times.values())
    cells = (f"{name} {share:.0%}" for name, share in zip(times, shares, strict=True))
    return f"{shape:8} {tokens:4} tokens: packed {statistics.median(packed) * 1e3:7.3f} ms; {', '.join(cells)}"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["granite", "qwen3"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 64, 512])
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    dtype = getattr(torch, arguments.dtype)
    for shape in arguments.shapes:
        experts, _, hidden, width = SHAPES[shape]
        count = -(-LEAST_BYTES // (3 * experts * hidden * width * dtype.itemsize))
        layers = [layer(shape, dtype) for _ in range(count)]
        for tokens in arguments.tokens:
            print(compare(layers, shape, dtype, tokens, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
