"""The records that the native module reads, and the checks of the arguments that fill them."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from . import _native
from ._arrays import Tensor, integers


@dataclass
class Spec:
    """What is None stays as the model has it."""

    top_k: int
    hidden_size: int
    intermediate_size: int
    activation: str | None = None
    parameters: Mapping[str, float] = field(default_factory=dict)
    clamp: float | None = None
    swiglu_alpha: float | None = None
    swiglu_limit: float | None = None
    weight_on_input: bool | None = None
    expert_map: list[int | None] | None = None
    layer: int = 0

    def __post_init__(self) -> None:
        for name in ("top_k", "hidden_size", "intermediate_size", "layer"):
            setattr(self, name, count(name, getattr(self, name)))


@dataclass
class Matrix:
    weight: _native.Array
    extras: list[_native.Array | None]
    inputs_first: bool = False
    packing: str = "plain"
    group_size: int | None = None
    block: tuple[int, int] | None = None
    code: tuple[int, bool] | None = None
    ggml_type: str | int | None = None
    is_symmetric: bool = False


@dataclass
class Arrangement:
    """Where and how a checkpoint holds some experts, as their host knows it."""

    module: str
    count: int
    names: list[str]
    """The projections in order, with down last. Without any, the usual ones are looked for."""
    inputs_first: bool | None
    """None if the shapes are to tell."""
    is_interleaved: bool
    is_biased: bool
    others: list[str] = field(default_factory=list)
    """Tensors under `module` that the host takes."""


def count(name: str, value: int) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name}: expected an integer, found {type(value).__name__}")
    if not 0 <= operator.index(value) < 2**32:
        raise ValueError(f"{name}: expected a count, found {value}")
    return operator.index(value)


def layer_number(module: str) -> int:
    """The first number in a module's name, or 0."""
    return next((int(word) for word in module.split(".") if word.isdigit()), 0)


def activation_name(activation: str | Enum) -> str:
    """An enum member stands for its value if that is a string, and otherwise for its name."""
    if isinstance(activation, Enum):
        return activation.value if isinstance(activation.value, str) else activation.name
    if not isinstance(activation, str):
        raise TypeError(f"activation: expected a string or an enum member, found {type(activation).__name__}")
    return activation


def slots(name: str, expert_map: Tensor) -> list[int | None]:
    """An expert map, with None for each -1."""
    return [None if expert == -1 else count(name, expert) for expert in integers(name, expert_map)]
