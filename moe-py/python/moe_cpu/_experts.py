"""Routed experts, packed once from tensors."""

from collections.abc import Mapping
from enum import Enum
from typing import Any, Literal

from . import _native
from ._arrays import Tensor
from ._calls import ExpertsCall
from ._loaded import Loaded
from ._options import Options
from ._projection import Projection, matrix
from ._spec import Spec, activation_name, slots


class Experts(Loaded):
    """The routed experts of one layer. The weights are copied; later changes to them are not seen.

    Give `down`, and either `gate` and `up`, or `gate_up`, or `up` alone for an activation whose name ends in
    _no_mul. Each is a tensor of floats or a `Projection`.

    Args:
        layout: "ENK" for [experts, outputs, inputs], or "EKN" for [experts, inputs, outputs]. The awq-gemm and gptq
            packings have a layout of their own, and ignore it.
        order: How `gate_up` holds the two: "halves" or "interleaved".
        activation_parameters: Any of `limit`, `alpha`, `beta` and `linear_beta` that the activation has.
        weight_on_input: Apply routing weights to the experts' inputs, as Llama-4 does.
        expert_map: For each id, the expert that it runs, or -1. Only the experts named are packed.
        layer: Names the folder in the cache.

    The other keywords are the fields of `Options`.
    """

    def __init__(
        self,
        *,
        down: Projection | Tensor,
        gate: Projection | Tensor | None = None,
        up: Projection | Tensor | None = None,
        gate_up: Projection | Tensor | None = None,
        layout: Literal["ENK", "EKN"],
        order: Literal["halves", "interleaved"] = "halves",
        hidden_size: int,
        intermediate_size: int,
        top_k: int,
        activation: str | Enum = "silu",
        activation_parameters: Mapping[str, float] | None = None,
        weight_on_input: bool = False,
        expert_map: Tensor | None = None,
        layer: int = 0,
        **options: Any,
    ) -> None:
        if layout not in ("ENK", "EKN"):
            raise ValueError(f"layout: expected ENK or EKN, found {layout!r}")
        if order not in ("halves", "interleaved"):
            raise ValueError(f"order: expected halves or interleaved, found {order!r}")
        given = {name: it for name, it in {"gate": gate, "up": up, "gate_up": gate_up}.items() if it is not None}
        arrangement = {"gate up": "separate", "gate_up": order, "up": "ungated"}.get(" ".join(given))
        if arrangement is None:
            raise TypeError(f"expected gate and up, gate_up, or up alone, found {list(given)}")
        matrices = [matrix(name, it, layout == "EKN") for name, it in (*given.items(), ("down", down))]
        spec = Spec(top_k, hidden_size, intermediate_size, activation_name(activation), layer=layer)
        spec.parameters, spec.weight_on_input = dict(activation_parameters or {}), weight_on_input
        spec.expert_map = None if expert_map is None else slots("expert_map", expert_map)
        self._native = _native.pack(
            matrices,
            arrangement,
            spec,
            Options(**options).resolve(),
        )
        self._describe(self._native)
        self._call = ExpertsCall(self._native)

    def __call__(
        self,
        hidden_states: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        *,
        mask: Tensor | None = None,
        output: Tensor | None = None,
    ) -> Tensor:
        """Return each token's weighted sum of its experts, [T, H], in the type of `hidden_states`.

        Args:
            hidden_states: [T, H] in float32, bfloat16 or float16.
            topk_ids: [T, k] integers. An id of -1 adds nothing.
            topk_weights: [T, k] floats.
            mask: A boolean for each id; true skips it.
            output: A contiguous tensor to fill and return, of any of the three types.
        """
        return self._call.experts(hidden_states, topk_ids, topk_weights, mask, output)
