"""The function behind ``experts_implementation="moe_cpu"``."""

from typing import Any
from weakref import WeakKeyDictionary

import torch

from .._arrays import refuse_gradients
from .._experts import Experts, run
from .._projection import Projection
from ._gate import identify

# For each module: what its parameters looked like when they were packed, and the result.
_PACKED: WeakKeyDictionary[torch.nn.Module, tuple[object, Experts]] = WeakKeyDictionary()


def forward(module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
    parameters, top_k = dict(module.named_parameters()), top_k_index.shape[-1]
    refuse_gradients(**parameters)
    # Tensors made in inference mode count no versions.
    stamp = top_k, [(it.data_ptr(), it.stride(), it.is_inference() or it._version) for it in parameters.values()]
    if module not in _PACKED or _PACKED[module][0] != stamp:
        _PACKED.pop(module, None)
        _PACKED[module] = stamp, _pack(module, hidden_states.shape[-1], top_k)
    return run(_PACKED[module][1]._native, hidden_states, top_k_index, top_k_weights, lenient=True)


def _pack(module: Any, hidden_size: int, top_k: int) -> Experts:
    def projection(name: str) -> Projection:
        return Projection(getattr(module, name), bias=getattr(module, f"{name}_bias") if module.has_bias else None)

    activation, parameters = identify(module)
    first: dict[str, Any] = (
        {"gate_up": projection("gate_up_proj")} if module.has_gate else {"up": projection("up_proj")}
    )
    return Experts(
        **first,
        down=projection("down_proj"),
        layout="EKN" if module.is_transposed else "ENK",
        order="halves" if module.is_concatenated else "interleaved",
        hidden_size=hidden_size,
        intermediate_size=module.down_proj.shape[1 if module.is_transposed else 2],
        top_k=top_k,
        activation=activation,
        activation_parameters=parameters,
    )
