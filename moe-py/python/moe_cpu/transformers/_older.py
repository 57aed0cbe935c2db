"""Experts from before transformers had one interface for them. They are packed from their loaded parameters."""

from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .._projection import Projection, matrix
from .._spec import Spec
from ._gate import Activation, gated, match
from ._modules import PackedExperts

Builder = Callable[[Any, Any, int, _native.Options], torch.nn.Module]
"""Takes a module, its parent, a number for the cache and the options, and gives the module's stand-in."""


def _pack(
    matrices: list[Any], order: str, top_k: int, activation: Activation, layer: int, options: _native.Options
) -> _native.Experts:
    """`matrices` are [E, N, K], with down last."""
    down = matrices[-1].weight if isinstance(matrices[-1], Projection) else matrices[-1]
    spec = Spec(top_k, down.shape[1], down.shape[2], *activation, layer=layer)
    return _native.pack([matrix("experts", it, False) for it in matrices], order, spec, options)


class _DbrxExperts(PackedExperts):
    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        return super().forward(hidden_states.flatten(0, -2), top_k_index, top_k_weights).view_as(hidden_states)


def _dbrx(module: Any, parent: Any, layer: int, options: _native.Options) -> torch.nn.Module:
    mlp = module.mlp
    gate, up, down = (it.view(module.num_experts, -1, module.hidden_size) for it in (mlp.w1, mlp.v1, mlp.w2))
    activation = gated(module, mlp.activation_fn)
    return _DbrxExperts(_pack([gate, up, down.mT], "separate", parent.top_k, activation, layer, options))


class _JetMoeBlock(torch.nn.Module):
    def __init__(self, block: Any, experts: PackedExperts) -> None:
        super().__init__()
        self.router = block.router
        self.bias = block.bias
        self.experts = experts

    def forward(self, layer_input: torch.Tensor) -> Any:
        flat = layer_input.flatten(0, -2)
        # The router gives its choices sorted by expert, with the place that each came from.
        places, _, gates, counts, _ = self.router(flat)
        unsorted = places.argsort().view(len(flat), -1)
        ids = torch.repeat_interleave(torch.tensor(counts, device=flat.device))
        return self.experts(flat, ids[unsorted], gates[unsorted]).view_as(layer_input) + self.bias


def _jetmoe(module: Any, parent: Any, layer: int, options: _native.Options) -> torch.nn.Module:
    matrices = [module.input_linear.weight, module.output_linear.weight]
    native = _pack(matrices, "halves", module.router.top_k, gated(module, module.activation), layer, options)
    return _JetMoeBlock(module, PackedExperts(native))


class _OneExpert(PackedExperts):
    def forward(self, hidden_states: torch.Tensor) -> Any:  # type: ignore[override]
        ones = hidden_states.new_ones(len(hidden_states), 1, dtype=torch.float32)
        return super().forward(hidden_states, torch.zeros_like(ones, dtype=torch.int32), ones)


def _one_by_one(module: Any, parent: Any, layer: int, options: _native.Options) -> torch.nn.Module:
    """Switch Transformers and NLLB-MoE call each expert as a module of its own, so each gets a stand-in."""
    for index, (name, expert) in enumerate(module.items()):
        if name.startswith("expert_"):
            linear = [it for it in expert.children() if isinstance(it, torch.nn.Linear)]
            matrices = [Projection(it.weight[None], bias=None if it.bias is None else it.bias[None]) for it in linear]
            activation = match(expert, expert.act, None)
            module[name] = _OneExpert(_pack(matrices, "ungated", 1, activation, layer * len(module) + index, options))
    return module  # type: ignore[no-any-return]


BUILDERS: dict[str, Builder] = {
    "DbrxExperts": _dbrx,
    "JetMoeMoE": _jetmoe,
    "NllbMoeExperts": _one_by_one,
    "SwitchTransformersExperts": _one_by_one,
}
