"""Importing this defines the operators `torch.ops.moe_cpu.*`, each with a fake implementation."""

import functools
from typing import Any

import torch

from . import _native
from ._fused import fused_moe
from ._topk import grouped_topk
from ._tracing import SHORTCUTS, callee

__all__ = ["torch"]

# `torch.library.custom_op` would wrap each call in several more layers of Python.
_LIBRARY = torch.library.Library("moe_cpu", "FRAGMENT")


def _define(name: str, schema: str, function: Any, fake: Any) -> None:
    _LIBRARY.define(name + schema)
    _LIBRARY.impl(name, function, "CPU")
    torch.library.register_fake(f"moe_cpu::{name}", fake, lib=_LIBRARY)


def _empty(method: str, number: torch.Tensor, first: torch.Tensor, *others: Any) -> torch.Tensor:
    *_, width, dtype = others
    leading = first.shape if method == "rows" else first.shape[:-1]
    return first.new_empty((*leading, width), dtype=dtype)


def _call(method: str, number: torch.Tensor, *arguments: Any) -> Any:
    *inputs, _width, _dtype = arguments
    return getattr(callee(number), method)(*inputs, output=_empty(method, number, *arguments))


def _routed_layer(number: torch.Tensor, x: torch.Tensor, *others: Any) -> Any:
    *inputs, _top_k, dtype = others
    return callee(number).layer(x, *inputs, output=x.new_empty(x.shape, dtype=dtype), reports=True)


def _fake_routed_layer(number: torch.Tensor, x: torch.Tensor, *others: Any) -> Any:
    *_, top_k, dtype = others
    return x.new_empty(x.shape, dtype=dtype), *_fake_grouped_topk(x, top_k)


def _grouped_topk(logits: torch.Tensor, *arguments: Any) -> Any:
    return grouped_topk(logits, logits, *arguments)


def _fake_grouped_topk(logits: torch.Tensor, topk: int, *_: Any) -> Any:
    return tuple(logits.new_empty((*logits.shape[:-1], topk), dtype=it) for it in (torch.int32, torch.float32))


def _fused_moe(
    tensors: list[Any], layer: list[int], activation: str, flags: list[bool], dtype: torch.dtype, *numbers: float | None
) -> Any:
    """The lists are runs of `fused_moe`'s own arguments, in order."""
    *operands, expert_map = tensors
    top_k, *placement = layer
    limit, beta, linear_beta = numbers
    output = operands[0].new_empty(operands[0].shape, dtype=dtype)
    arguments: list[Any] = [*operands, top_k, activation, *placement, expert_map, output, *flags, limit]
    return fused_moe(*arguments, activation_situ_beta=beta, activation_situ_linear_beta=linear_beta)


def _fake_fused_moe(tensors: list[Any], layer: Any, activation: str, flags: Any, dtype: torch.dtype, *_: Any) -> Any:
    return tensors[0].new_empty(tensors[0].shape, dtype=dtype)


# The methods of a `Callee`, with their inputs.
_METHODS = {
    "experts": "Tensor x, Tensor ids, Tensor weights, Tensor? mask",
    "module": "Tensor x, Tensor ids, Tensor weights, Tensor?[] parameters",
    "layer": "Tensor x, Tensor? input_ids, Tensor? ids, Tensor? weights",
    "linear": "Tensor x",
    "rows": "Tensor ids",
}
for _method, _inputs in _METHODS.items():
    _define(
        _method,
        f"(Tensor number, {_inputs}, SymInt width, ScalarType? dtype) -> Tensor",
        functools.partial(_native.run_operator, SHORTCUTS[_method], functools.partial(_call, _method)),
        functools.partial(_empty, _method),
    )
_define(
    "routed_layer",
    f"(Tensor number, {_METHODS['layer']}, int top_k, ScalarType? dtype) -> (Tensor, Tensor, Tensor)",
    _routed_layer,
    _fake_routed_layer,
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
