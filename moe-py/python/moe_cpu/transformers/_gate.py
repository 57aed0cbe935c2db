"""Finds out which activation some experts apply. No flag says so, so it is run beside our own."""

import functools
import math
import re
from collections.abc import Callable, Iterator
from itertools import product
from types import BuiltinFunctionType, FunctionType, NoneType
from typing import Any

import torch

from .._experts import Experts

Activation = tuple[str, dict[str, float]]
Function = Callable[[Any, torch.Tensor], Any]
"""Takes a module and the outputs of its first product."""

# That of the experts which the function is tried on.
_WIDTH = 32
_PLAIN = (int, float, str, NoneType, FunctionType, BuiltinFunctionType)
# The size of the values in each row of the probe.
_SIZES = torch.tensor([0.01, 1, 1, 2, 2, 5, 10, 100, 10_000] * 4, dtype=torch.float32, device="cpu")[:, None]


class Gate:
    """Follows the activation of one module, which its owner may change between any two calls."""

    def __init__(self, function: Function, order: str) -> None:
        """`order` is how the function's argument holds gate and up."""
        self._function, self._order = function, order
        self._state: _State | None = None
        self._outputs = torch.empty(0, device="cpu")
        self._activation: Activation | None = None

    def current(self, module: Any) -> Activation | None:
        """The name and parameters of the module's activation, or None if it is none of ours."""
        if self._state is not None and self._state.holds_for(module):
            return self._activation
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            outputs = self._function(module, _probe(self._order).clone())
        if not torch.equal(outputs, self._outputs):
            self._activation, self._outputs = _match(module, outputs, self._order), outputs
        self._state = _State.of(module)
        return self._activation

    def required(self, module: Any) -> Activation:
        if (activation := self.current(module)) is None:
            raise NotImplementedError(f"the gate function of {type(module).__name__} is none of those that moe_cpu has")
        return activation


class _Settings:
    """The plain attributes of an object, as they are now. It keeps nothing that could lead back to a model."""

    def __init__(self, owner: object) -> None:
        plain = {name: it for name, it in vars(owner).items() if isinstance(it, _PLAIN)}
        self._count, self._items = len(vars(owner)), plain.items()

    def hold_for(self, owner: object) -> bool:
        try:
            return len(vars(owner)) == self._count and self._items <= vars(owner).items()
        except RuntimeError:  # An attribute has become a tensor, and those do not compare as a whole.
            return False


class _State:
    """All that a module's activation can depend on, where that is known. Comparing it is far quicker than a probe."""

    def __init__(self, module: Any, functions: list[tuple[Any, str, Any]]) -> None:
        self._own, self._apply_gate = _Settings(module), getattr(type(module), "_apply_gate", None)
        self._config = _Settings(module.config) if hasattr(module, "config") else None
        self._functions = [(siblings, name, it, type(it), _Settings(it)) for siblings, name, it in functions]

    @classmethod
    def of(cls, module: Any) -> "_State | None":
        """None if a tensor has a say, or other code than PyTorch's and transformers', which may read anything."""
        # Each activation module, with the place where its parent holds it.
        functions = [
            (parent._modules, name, child)
            for parent in module.modules()
            for name, child in parent._modules.items()
            if name in ("act", "act_fn", "activation", "activation_fn") and child is not None
        ]
        attributes = [it for owner in (module, *(it for *_, it in functions)) for it in vars(owner).values()]
        code = [it for it in attributes if callable(it)]
        # Any other callable could be replaced without a trace in the settings.
        if not all(isinstance(it, _PLAIN) for it in code):
            return None
        code += [type(it).forward for *_, it in functions] + [getattr(type(module), "_apply_gate", torch.neg)]
        is_known = all(re.match(r"(torch|transformers)\b", getattr(it, "__module__", None) or "") for it in code)
        has_hooks = any(it._forward_hooks or it._forward_pre_hooks for *_, it in functions)
        tensors = [name for name in (*module._parameters, *module._buffers) if "_proj" not in name]
        tensors += [name for *_, it in functions for name in (*it._parameters, *it._buffers)]
        return cls(module, functions) if is_known and not has_hooks and not tensors else None

    def holds_for(self, module: Any) -> bool:
        for siblings, name, function, kind, settings in self._functions:
            has_hooks = function._forward_hooks or function._forward_pre_hooks
            if siblings.get(name) is not function or type(function) is not kind or has_hooks:
                return False
            if not settings.hold_for(function):
                return False
        if getattr(type(module), "_apply_gate", None) is not self._apply_gate or not self._own.hold_for(module):
            return False
        return self._config is None or self._config.hold_for(module.config)


@functools.cache
def _probe(order: str) -> torch.Tensor:
    """Values from 1/100 to 10,000."""
    inputs, generator = _WIDTH * (1 if order == "ungated" else 2), torch.Generator().manual_seed(0)
    return torch.randn(len(_SIZES), inputs, generator=generator, dtype=torch.float32, device="cpu") * _SIZES


def _candidates(module: Any, order: str) -> Iterator[Activation]:
    if order == "ungated":
        yield from ((f"{name}_no_mul", {}) for name in ("relu2", "relu", "silu", "gelu_tanh"))
        return
    owners = [*module.modules(), *([module.config] if hasattr(module, "config") else [])]

    def numbers(pattern: str) -> set[float]:
        values = (it for owner in owners for name, it in vars(owner).items() if re.search(pattern, name))
        return {float(value) for value in values if isinstance(value, int | float) and value > 0}

    for limit in numbers("limit$"):
        yield from ((name, {"limit": limit}) for name in ("clamped_swiglu", "swiglustep"))
        yield from (("swigluoai", {"limit": limit, "alpha": alpha}) for alpha in numbers("alpha$"))
    yield from ((name, {}) for name in ("silu", "gelu", "gelu_tanh", "relu", "swigluoai", "swiglustep", "situ"))
    caps = numbers("(cap|beta)$")
    yield from (("situ", {"beta": beta, "linear_beta": other}) for beta, other in product(caps, caps | {math.inf}))


def _match(module: Any, expected: torch.Tensor, order: str) -> Activation | None:
    """The activation that gives these outputs for the probe."""
    for name, parameters in _candidates(module, order):
        found = _our_outputs(order, name, *parameters.items())
        if found.shape == expected.shape and ((found - expected).abs() <= 2e-5 * (expected.abs() + _SIZES)).all():
            return name, parameters
    return None


@functools.lru_cache(64)
def _our_outputs(order: str, name: str, *parameters: tuple[str, float]) -> torch.Tensor:
    """What one of our activations gives for the probe. With identity weights, that is a layer's output."""
    probe = _probe(order)
    identity = torch.eye(probe.shape[1], dtype=torch.float32, device="cpu")[None]
    first: dict[str, Any] = {"up" if order == "ungated" else "gate_up": identity}
    experts = Experts(
        **first,
        down=identity[..., :_WIDTH],
        layout="ENK",
        order="interleaved" if order == "interleaved" else "halves",
        hidden_size=probe.shape[1],
        intermediate_size=_WIDTH,
        top_k=1,
        activation=name,
        activation_parameters=dict(parameters),
        isa="portable",
        threads=1,
    )
    ones = torch.ones_like(probe[:, :1])
    outputs: torch.Tensor = experts(probe, torch.zeros_like(ones, dtype=torch.int32), ones)
    return outputs[:, :_WIDTH]
