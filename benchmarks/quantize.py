"""The error that quantizing causes in one layer of a released model, on its real hidden states.

It needs moe_cpu, PyTorch and transformers. The reference is transformers' own block in float32.
"""

from pathlib import Path

import moe_cpu
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, LAYER, TOKENS = "ibm-granite/granite-3.1-1b-a400m-instruct", 12, 512
TEXT = Path(__file__).parent.parent / "examples/sample.txt"


def nearest(weight: torch.Tensor, signed: bool) -> torch.Tensor:
    """Int4 in groups of 32, with a BF16 scale from the largest weight alone. If `signed`, that weight becomes -8."""
    groups = weight.reshape(-1, 32)
    largest = groups.gather(1, groups.abs().argmax(1, keepdim=True))
    scales = (largest / -8 if signed else largest.abs() / 7.5).bfloat16().float()
    return ((groups / scales).nan_to_num().round().clamp(-8, 7) * scales).reshape(weight.shape)


@torch.inference_mode()
def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, num_hidden_layers=LAYER + 1)
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT.read_text(), return_tensors="pt").input_ids
    block, seen = model.model.layers[LAYER].block_sparse_moe, []
    with block.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output))):
        model(tokens[:, :TOKENS], logits_to_keep=1)
    ((hidden, expected),) = seen

    def report(name: str, found: torch.Tensor, weight_error: float | None) -> None:
        print(
            f"{name:28} output error {(found - expected).norm() / expected.norm():.2e}, weight error {weight_error:.2e}"
        )

    for name in ("int8", "int4"):
        layer = moe_cpu.Layer.from_pretrained(MODEL, LAYER, quantize=name)
        report(name, layer(hidden), layer.weight_error)
    weights = list(block.experts.parameters())
    exact = [weight.clone() for weight in weights]
    for name, signed in ("round to nearest", False), ("round to nearest, signed", True):
        rounded = [weight.copy_(nearest(own, signed)) for weight, own in zip(weights, exact, strict=True)]
        after, before = (torch.cat([tensor.flatten() for tensor in tensors]).double() for tensors in (rounded, exact))
        report(name, block(hidden), float((after - before).norm() / before.norm()))


if __name__ == "__main__":
    main()
