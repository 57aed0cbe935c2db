"""Finds out which activation an experts module applies. No flag says so, so it is run beside our own."""

from collections.abc import Iterator
from typing import Any

import torch

from .._experts import Experts

Activation = tuple[str, dict[str, float]]
_WIDTH = 32


def _candidates(module: Any) -> Iterator[Activation]:
    def numbers(*names: str) -> set[float]:
        values = (getattr(owner, name, None) for owner in (module, module.config) for name in names)
        return {float(value) for value in values if isinstance(value, int | float) and value > 0}

    for limit in numbers("limit", "swiglu_limit"):
        yield from ((name, {"limit": limit}) for name in ("clamped_swiglu", "swiglustep"))
        yield from (("swigluoai", {"limit": limit, "alpha": alpha}) for alpha in numbers("alpha", "swiglu_alpha"))
    yield from ((name, {}) for name in ("silu", "gelu", "gelu_tanh", "swigluoai", "swiglustep", "situ"))


def identify(module: Any) -> Activation:
    """The name and parameters of the activation that matches the module's on values from 1/100 to 10,000."""
    if module.has_post_expert_norm:
        raise NotImplementedError(f"{type(module).__name__} has a norm after each expert, which moe_cpu lacks")
    inputs, generator = _WIDTH * (2 if module.has_gate else 1), torch.Generator().manual_seed(0)
    sizes = torch.tensor([0.01, 1, 1, 2, 2, 5, 10, 100, 10_000] * 4, dtype=torch.float32, device="cpu")[:, None]
    probe = torch.randn(len(sizes), inputs, generator=generator, dtype=torch.float32, device="cpu") * sizes
    with torch.no_grad():
        expected = (module._apply_gate if module.has_gate else module.act_fn)(probe.clone())
    # With identity weights, a layer's output is its activation.
    identity = torch.eye(inputs, dtype=torch.float32, device="cpu")[None]
    first: dict[str, Any] = {"gate_up" if module.has_gate else "up": identity}
    for name, parameters in _candidates(module) if module.has_gate else [("relu2_no_mul", {})]:
        experts = Experts(
            **first,
            down=identity[..., :_WIDTH],
            layout="ENK",
            order="halves" if module.is_concatenated else "interleaved",
            hidden_size=inputs,
            intermediate_size=_WIDTH,
            top_k=1,
            activation=name,
            activation_parameters=parameters,
            isa="portable",
            threads=1,
        )
        found = experts(probe, torch.zeros_like(sizes, dtype=torch.int32), torch.ones_like(sizes))[:, :_WIDTH]
        if found.shape == expected.shape and ((found - expected).abs() <= 2e-5 * (expected.abs() + sizes)).all():
            return name, parameters
    raise NotImplementedError(f"the gate function of {type(module).__name__} is none of those that moe_cpu has")
