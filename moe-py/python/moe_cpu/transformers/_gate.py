"""Finds out which activation some experts apply. No flag says so, so it is run beside our own."""

import math
import re
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch

from .._experts import Experts

Activation = tuple[str, dict[str, float]]
_WIDTH = 32


def _candidates(module: Any) -> Iterator[Activation]:
    owners = [*module.modules(), *([module.config] if hasattr(module, "config") else [])]

    def numbers(pattern: str) -> set[float]:
        values = (it for owner in owners for name, it in vars(owner).items() if re.search(pattern, name))
        return {float(value) for value in values if isinstance(value, int | float) and value > 0}

    for limit in numbers("limit$"):
        yield from ((name, {"limit": limit}) for name in ("clamped_swiglu", "swiglustep"))
        yield from (("swigluoai", {"limit": limit, "alpha": alpha}) for alpha in numbers("alpha$"))
    yield from ((name, {}) for name in ("silu", "gelu", "gelu_tanh", "swigluoai", "swiglustep", "situ"))
    caps = numbers("(cap|beta)$")
    yield from (("situ", {"beta": beta, "linear_beta": other}) for beta, other in product(caps, caps | {math.inf}))


def identify(module: Any) -> Activation:
    """The activation of a module with transformers' interface for experts."""
    order = ("halves" if module.is_concatenated else "interleaved") if module.has_gate else None
    return match(module, module._apply_gate if module.has_gate else module.act_fn, order)


def gated(module: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Activation:
    """The activation of a module that multiplies up by `function` of gate."""
    return match(module, lambda both: function(both[:, :_WIDTH]) * both[:, _WIDTH:], "halves")


def match(module: Any, function: Callable[[torch.Tensor], torch.Tensor], order: Any) -> Activation:
    """The name and parameters of the activation that matches `function` on values from 1/100 to 10,000.

    `order` is how its argument holds gate and up, or None if there is no gate.
    """
    inputs, generator = _WIDTH * (2 if order else 1), torch.Generator().manual_seed(0)
    sizes = torch.tensor([0.01, 1, 1, 2, 2, 5, 10, 100, 10_000] * 4, dtype=torch.float32, device="cpu")[:, None]
    probe = torch.randn(len(sizes), inputs, generator=generator, dtype=torch.float32, device="cpu") * sizes
    with torch.no_grad():
        expected = function(probe.clone())
    # With identity weights, a layer's output is its activation.
    identity = torch.eye(inputs, dtype=torch.float32, device="cpu")[None]
    first: dict[str, Any] = {"gate_up" if order else "up": identity}
    for name, parameters in _candidates(module) if order else [("relu2_no_mul", {}), ("relu_no_mul", {})]:
        experts = Experts(
            **first,
            down=identity[..., :_WIDTH],
            layout="ENK",
            order=order or "halves",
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
