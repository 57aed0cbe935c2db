"""The function behind ``experts_implementation="moe_cpu"``."""

import weakref
from typing import Any

import torch

from .. import _native
from .._arrays import Tensor, refuse_gradient
from .._calls import ExpertsCall
from .._options import options
from .._projection import Projection, matrix
from .._spec import Spec
from .._tracing import Callee, trace
from ._gate import identify
from ._modules import run_by_pair


class _Repacking(Callee):
    """A packed copy of a module's experts, which follows their changes."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self._module = weakref.ref(module)
        self._stamp: object = None
        self._call: ExpertsCall | None = None

    def experts(self, states: Tensor, ids: Tensor, weights: Tensor, mask: None = None, output: Tensor = None) -> Tensor:
        module: Any = self._module()
        top_k = 1 if module.has_post_expert_norm else ids.shape[-1]
        # Tensors made in inference mode count no versions.
        stamp = top_k, [(it.data_ptr(), it.stride(), it.is_inference() or it._version) for it in module.parameters()]
        if self._call is None or self._stamp != stamp:
            self._call = None  # Its memory is free before the next is packed.
            spec = Spec(top_k, *sizes_of(module), *identify(module))
            self._call = ExpertsCall(pack_parameters(module, spec, options()), lenient=True)
            self._stamp = stamp
        if not module.has_post_expert_norm:
            return self._call.experts(states, ids, weights, output=output)
        result = run_by_pair(self._call, module, states, ids, weights)
        return result if output is None else output.copy_(result)


_OF_MODULE: weakref.WeakKeyDictionary[torch.nn.Module, _Repacking] = weakref.WeakKeyDictionary()


def _repacking(module: Any) -> _Repacking:
    if module not in _OF_MODULE:
        _OF_MODULE[module] = _Repacking(module)
    return _OF_MODULE[module]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _number(module: Any, identity: int) -> int:
    """This runs once, as a graph is traced. Asking for the `identity` ties that graph to the module."""
    return int(_repacking(module).number)


def forward(module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
    for name, parameter in module.named_parameters():
        refuse_gradient(name, parameter)
    if not torch.compiler.is_compiling():
        return _repacking(module).experts(hidden_states, top_k_index, top_k_weights)
    refuse_gradient("hidden_states", hidden_states)
    inputs = [hidden_states, top_k_index, top_k_weights, None]
    return trace("experts", _number(module, id(module)), inputs, hidden_states.shape[-1])


def sizes_of(module: Any) -> tuple[int, int]:
    """The hidden size and the width of a module's experts."""
    _, first, second = module.down_proj.shape
    return (second, first) if module.is_transposed else (first, second)


def pack_parameters(module: Any, spec: Spec, chosen: _native.Options) -> _native.Experts:
    matrices = []
    for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"):
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        matrices.append(matrix(name, Projection(getattr(module, name), bias=bias), module.is_transposed))
    order = ("halves" if module.is_concatenated else "interleaved") if module.has_gate else "ungated"
    return _native.pack(matrices, order, spec, chosen)
