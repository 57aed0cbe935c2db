"""Importing this defines the operators `torch.ops.moe_cpu.*`, each with a fake implementation."""

import functools
from typing import Any

import torch

from ._fused import fused_moe
from ._topk import grouped_topk
from ._tracing import CALLEES

__all__ = ["torch"]

# `torch.library.custom_op` would wrap each call in several more layers of Python.
_LIBRARY = torch.library.Library("moe_cpu", "FRAGMENT")


def _define(name: str, schema: str, function: Any, fake: Any) -> None:
    _LIBRARY.define(name + schema)
    _LIBRARY.impl(name, function, "CPU")
    torch.library.register_fake(f"moe_cpu::{name}", fake, lib=_LIBRARY)


def _call(method: str, number: torch.Tensor, inputs: list[Any], shape: list[int], dtype: torch.dtype) -> Any:
    output = number.new_empty(shape, dtype=dtype)
    return getattr(CALLEES[int(number)], method)(*inputs, output=output)


def _fake_call(number: torch.Tensor, inputs: list[Any], shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    return number.new_empty(shape, dtype=dtype)


def _grouped_topk(logits: torch.Tensor, *arguments: Any) -> Any:
    return grouped_topk(logits, logits, *arguments)


def _fake_grouped_topk(logits: torch.Tensor, topk: int, *_: Any) -> Any:
    return tuple(logits.new_empty((logits.shape[0], topk), dtype=it) for it in (torch.int32, torch.float32))


def _fused_moe(
    tensors: list[Any], layer: list[int], activation: str, flags: list[bool], dtype: torch.dtype, *numbers: float | None
) -> Any:
    """The lists are runs of `fused_moe`'s own arguments, in order."""
    *operands, expert_map = tensors
    top_k, *placement = layer
    limit, beta, linear_beta = numbers
    output = operands[0].new_empty(operands[0].shape, dtype=dtype)
    arguments = [*operands, top_k, activation, *placement, expert_map, output, *flags, limit]
    return fused_moe(*arguments, activation_situ_beta=beta, activation_situ_linear_beta=linear_beta)


def _fake_fused_moe(tensors: list[Any], layer: Any, activation: str, flags: Any, dtype: torch.dtype, *_: Any) -> Any:
    return tensors[0].new_empty(tensors[0].shape, dtype=dtype)


for _name in ("experts", "layer", "linear", "rows"):
    _define(
        _name,
        "(Tensor number, Tensor?[] inputs, SymInt[] shape, ScalarType dtype) -> Tensor",
        functools.partial(_call, _name),
        _fake_call,
    )
_define(
    "grouped_topk",
    "(Tensor logits, int topk, bool renormalize, int groups, int kept, Tensor? bias, Tensor scale) -> (Tensor, Tensor)",
    _grouped_topk,
    _fake_grouped_topk,
)
_define(
    "fused_moe",
    "(Tensor?[] tensors, int[] layer, str activation, bool[] flags, ScalarType dtype,"
    " float? limit, float? beta, float? linear_beta) -> Tensor",
    _fused_moe,
    _fake_fused_moe,
)
