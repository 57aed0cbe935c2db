"""Experts from before transformers had one interface for them. They are packed from their loaded parameters.

Any call that the packed weights cannot serve goes to the module's own `forward`, which reads them as floats.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _native
from .._projection import Projection, matrix
from .._spec import Spec
from ._forward import needs_gradients
from ._gate import Gate
from ._modules import PackedModule
from ._stacks import PackedLayer, Role, install, layer_of

_GATES: weakref.WeakKeyDictionary[torch.nn.Module, Gate] = weakref.WeakKeyDictionary()


class _Older(PackedModule):
    _order = "halves"
    _owners: dict[str, type]
    """The class of the module that holds each parameter, by the parameter's name."""

    def _activate(self: Any, outputs: torch.Tensor) -> Any:
        raise NotImplementedError

    def _run(self: Any, call: Any, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    @classmethod
    def pack(cls, module: Any, name: str, roles: list[Role], matrices: list[Any], spec: Spec, options: Any) -> None:
        """`matrices` are [E, N, K], with down last. The `spec` lacks the activation."""
        cls.adopt(module)
        spec.activation, spec.parameters = activation = module._gate().required(module)
        order = "separate" if len(matrices) == 3 else cls._order
        native = _native.pack([matrix(name, it, False) for it in matrices], order, spec, options)
        install(module, name, PackedLayer(native, activation, spec.intermediate_size, order != "ungated"), roles)
        module._owners = {it.name: type(module.get_submodule(it.name.partition(".")[0])) for it in roles}

    def _gate(self) -> Gate:
        if self not in _GATES:
            _GATES[self] = Gate(self._classes[0]._activate, self._order)  # type: ignore[attr-defined]
        return _GATES[self]

    def _own_parameters(self) -> Iterator[Any]:
        """None stands for one whose module has been wrapped, as by an adapter, or is watched by a hook."""
        for name, kind in self._owners.items():
            owner, _, key = name.partition(".")
            module: Any = self._modules[owner]
            is_plain = not module._forward_hooks and not module._forward_pre_hooks and type(module) is kind
            yield module._parameters.get(key) if is_plain else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        tensors, inputs = list(self._own_parameters()), [*arguments, *keywords.values()]
        layer = layer_of(tensors, list(self._owners))
        # Dropout and noise are in the module's own code.
        is_usual = layer and not self.training and inputs[0].dtype != torch.float64
        if is_usual and not needs_gradients(list(self.parameters()), *inputs):
            if layer and self._gate().current(self) == layer.activation:
                return self._run(layer.call.experts, *arguments, **keywords)
        return super().forward(*arguments, **keywords)


def _gated(function: Callable[[torch.Tensor], torch.Tensor], outputs: torch.Tensor) -> torch.Tensor:
    gate, up = outputs.chunk(2, -1)
    return function(gate) * up


class _DbrxExperts(_Older):
    def _activate(self: Any, outputs: torch.Tensor) -> Any:
        return _gated(self.mlp.activation_fn, outputs)

    def _run(self, call: Any, hidden_states: torch.Tensor, top_k_index: Any, top_k_weights: Any) -> Any:
        return call(hidden_states.flatten(0, -2), top_k_index, top_k_weights).view_as(hidden_states)


def _dbrx(module: Any, parent: Any, name: str, layer: int, options: _native.Options) -> None:
    mlp = module.mlp
    gate, up, down = (it.view(module.num_experts, -1, module.hidden_size) for it in (mlp.w1, mlp.v1, mlp.w2))
    roles = [
        Role("mlp.w1", False, arrange=lambda it: it.chunk(2)[0]),
        Role("mlp.v1", False, arrange=lambda it: it.chunk(2)[1]),
        Role("mlp.w2", True, arrange=lambda it: it.T),
    ]
    spec = Spec(parent.top_k, module.hidden_size, gate.shape[1], layer=layer)
    _DbrxExperts.pack(module, name, roles, [gate, up, down.mT], spec, options)


class _JetMoeBlock(_Older):
    def _activate(self: Any, outputs: torch.Tensor) -> Any:
        return _gated(self.activation, outputs)

    def _run(self: Any, call: Any, layer_input: torch.Tensor) -> Any:
        flat = layer_input.flatten(0, -2)
        # The router gives its choices sorted by expert, with the place that each came from.
        places, _, gates, counts, _ = self.router(flat)
        unsorted = places.argsort().view(len(flat), -1)
        ids = torch.repeat_interleave(torch.tensor(counts, device=flat.device))
        return call(flat, ids[unsorted], gates[unsorted]).view_as(layer_input) + self.bias


def _jetmoe(module: Any, parent: Any, name: str, layer: int, options: _native.Options) -> None:
    first, down = module.input_linear.weight, module.output_linear.weight
    roles = [Role("input_linear.weight", False), Role("output_linear.weight", True)]
    spec = Spec(module.router.top_k, down.shape[1], down.shape[2], layer=layer)
    _JetMoeBlock.pack(module, name, roles, [first, down], spec, options)


class _OneExpert(_Older):
    _order = "ungated"

    def _activate(self: Any, outputs: torch.Tensor) -> Any:
        return self.act(outputs)

    def _run(self, call: Any, hidden_states: torch.Tensor) -> Any:
        ones = hidden_states.new_ones(len(hidden_states), 1, dtype=torch.float32)
        return call(hidden_states, torch.zeros_like(ones, dtype=torch.int32), ones)


def _one_by_one(module: Any, parent: Any, name: str, layer: int, options: _native.Options) -> None:
    """Switch Transformers and NLLB-MoE call each expert as a module of its own, so each is packed by itself."""
    for index, (key, expert) in enumerate(module.items()):
        if not key.startswith("expert_"):
            continue
        linear = {own: it for own, it in expert.named_children() if isinstance(it, torch.nn.Linear)}
        roles = [
            Role(f"{own}.{kind}", is_down, kind == "bias")
            for is_down, (own, it) in zip((False, True), linear.items(), strict=True)
            for kind, _ in it.named_parameters()
        ]
        matrices = [
            Projection(it.weight[None], bias=None if it.bias is None else it.bias[None]) for it in linear.values()
        ]
        _, hidden, width = matrices[1].weight.shape
        spec = Spec(1, hidden, width, layer=layer * len(module) + index)
        _OneExpert.pack(expert, f"{name}.{key}", roles, matrices, spec, options)


# Each takes a module, its parent, its name, a number for the cache and the options.
PACKERS: dict[str, Callable[[Any, Any, str, int, _native.Options], None]] = {
    "DbrxExperts": _dbrx,
    "JetMoeMoE": _jetmoe,
    "NllbMoeExperts": _one_by_one,
    "SwitchTransformersExperts": _one_by_one,
}
