"""The function behind ``experts_implementation="moe_cpu"``."""

from typing import Any
from weakref import WeakKeyDictionary

import torch

from .. import _native
from .._arrays import refuse_gradients
from .._experts import run
from .._options import options
from .._projection import Projection, matrix
from .._spec import Spec
from ._gate import identify
from ._modules import run_by_pair

# For each module: what its parameters looked like when they were packed, and the result.
_PACKED: WeakKeyDictionary[torch.nn.Module, tuple[object, _native.Experts]] = WeakKeyDictionary()


def forward(module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
    parameters = dict(module.named_parameters())
    refuse_gradients(**parameters)
    top_k = 1 if module.has_post_expert_norm else top_k_index.shape[-1]
    # Tensors made in inference mode count no versions.
    stamp = top_k, [(it.data_ptr(), it.stride(), it.is_inference() or it._version) for it in parameters.values()]
    if module not in _PACKED or _PACKED[module][0] != stamp:
        _PACKED.pop(module, None)
        spec = Spec(top_k, *sizes_of(module), *identify(module))
        _PACKED[module] = stamp, pack_parameters(module, spec, options())
    if module.has_post_expert_norm:
        return run_by_pair(_PACKED[module][1], module, hidden_states, top_k_index, top_k_weights)
    return run(_PACKED[module][1], hidden_states, top_k_index, top_k_weights, lenient=True)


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
