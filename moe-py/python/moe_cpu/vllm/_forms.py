"""The tensors that each format stores for a projection, under a checkpoint's own suffixes."""

from dataclasses import dataclass

import torch

from .._projection import Projection, matrix
from .._spec import Matrix

ALL = None


@dataclass(frozen=True)
class Part:
    """One of a projection's tensors."""

    suffix: str
    role: str
    """Its argument of `Projection`."""
    dtype: torch.dtype | None
    """None for scales that may be any floats."""
    outputs: int | None = 1
    """The outputs that one element is for, or `ALL`."""
    inputs: int | None = 1


@dataclass(frozen=True)
class Form:
    name: str
    parts: tuple[Part, ...]
    packing: str = "plain"
    group_size: int | None = None
    block: tuple[int, int] | None = None
    inputs_first: bool = False
    is_symmetric: bool = False

    @property
    def output_axis(self) -> int:
        return -1 if self.inputs_first else -2

    @property
    def input_axis(self) -> int:
        return -2 if self.inputs_first else -1

    def shape(self, part: Part, outputs: list[int], inputs: int) -> tuple[int, ...]:
        """Of the part of projections with these `outputs`, which lie one after another."""
        if part.outputs is ALL:
            return (len(outputs),)
        shape = sum(elements(it, part.outputs) for it in outputs), elements(inputs, part.inputs)
        return shape[::-1] if self.inputs_first else shape

    def cut(
        self, tensors: dict[Part, torch.Tensor], index: int, outputs: range, inputs: int
    ) -> dict[Part, torch.Tensor]:
        """Views of some outputs and the first inputs. A part that is for all outputs gives its entry at `index`."""
        views = {}
        for part, tensor in tensors.items():
            if part.outputs is ALL:
                views[part] = tensor[..., index]
                continue
            first, count = elements(outputs.start, part.outputs), elements(len(outputs), part.outputs)
            rows = tensor.narrow(self.output_axis, first, count)
            views[part] = rows.narrow(self.input_axis, 0, elements(inputs, part.inputs))
        return views

    def matrix(self, name: str, tensors: dict[Part, torch.Tensor], bias: torch.Tensor | None = None) -> Matrix:
        by_role = {part.role: tensor for part, tensor in tensors.items()}
        weight = by_role.pop("weight")
        stated = {"packing": self.packing, "group_size": self.group_size, "block": self.block}
        result = matrix(name, Projection(weight, bias=bias, **by_role, **stated), inputs_first=False)  # type: ignore[arg-type]
        result.is_symmetric = self.is_symmetric
        return result

    def require_whole(self, name: str, axis: str, size: int) -> None:
        """Refuse a cut after `size` "outputs" or "inputs" that would split what one element is for."""
        for part in self.parts:
            unit = getattr(part, axis)
            if unit is not ALL and size % unit:
                raise ValueError(
                    f"{name}: a cut after {size} {axis} would split {part.suffix}, which has one element for each "
                    f"{unit}. Use fewer ranks, or for experts --enable-expert-parallel"
                )


def elements(count: int, unit: int | None) -> int:
    return 1 if unit is ALL else -(-count // unit)


def floats(dtype: torch.dtype) -> Form:
    return Form(str(dtype).removeprefix("torch."), (Part("weight", "weight", dtype),))


def fp8(outputs: int | None, inputs: int | None, scales: str = "weight_scale") -> Form:
    """With a scale for each block of `outputs` by `inputs`."""
    parts = Part("weight", "weight", torch.float8_e4m3fn), Part(scales, "scales", None, outputs, inputs)
    return Form("fp8", parts, block=(outputs, inputs) if outputs and inputs else None)


def mxfp8() -> Form:
    scales = Part("weight_scale", "scales", torch.uint8, inputs=32)
    return Form("mxfp8", (Part("weight", "weight", torch.float8_e4m3fn), scales))


def mxfp4(codes: str = "weight") -> Form:
    scales = Part("weight_scale", "scales", torch.uint8, inputs=32)
    return Form("mxfp4", (Part(codes, "weight", torch.uint8, inputs=2), scales))


def nvfp4(codes: str, overall: str, role: str) -> Form:
    scales = Part("weight_scale", "scales", torch.float8_e4m3fn, inputs=16)
    parts = Part(codes, "weight", torch.uint8, inputs=2), scales, Part(overall, role, torch.float32, ALL, ALL)
    return Form("nvfp4", parts)


def awq(group: int | None) -> Form:
    parts = (
        Part("qweight", "weight", torch.int32, outputs=8),
        Part("scales", "scales", None, inputs=group),
        Part("qzeros", "zeros", torch.int32, 8, group),
    )
    return Form("awq", parts, "awq-gemm", group, inputs_first=True)


def gptq(bits: int, group: int | None, packing: str, is_symmetric: bool) -> Form:
    parts = (
        Part("qweight", "weight", torch.int32, inputs=32 // bits),
        Part("scales", "scales", None, inputs=group),
        Part("qzeros", "zeros", torch.int32, 32 // bits, group),
    )
    return Form(f"gptq{bits}", parts, packing, group, inputs_first=True, is_symmetric=is_symmetric)


def packed_integers(bits: int, group: int | None, has_zeros: bool) -> Form:
    """compressed-tensors' `pack-quantized`."""
    codes = Part("weight_packed", "weight", torch.int32, inputs=32 // bits)
    zeros = [Part("weight_zero_point", "zeros", torch.int32, 32 // bits, group)] if has_zeros else []
    parts = codes, Part("weight_scale", "scales", None, inputs=group), *zeros
    return Form(f"int{bits}", parts, "compressed-tensors", group)


def int8(outputs: int | None, group: int | None) -> Form:
    parts = Part("weight", "weight", torch.int8), Part("weight_scale", "scales", None, outputs, group)
    return Form("int8", parts, group_size=group)
