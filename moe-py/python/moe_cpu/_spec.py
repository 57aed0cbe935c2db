"""The records that the native module reads, and the options that every loader takes."""

import ctypes
import functools
import operator
import os
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeAlias

from . import _native
from ._arrays import Tensor, integers

PathLike: TypeAlias = str | os.PathLike[str]


@dataclass
class Spec:
    top_k: int
    hidden_size: int
    intermediate_size: int
    activation: str | None = None
    parameters: Mapping[str, float] = field(default_factory=dict)
    clamp: float | None = None
    weight_on_input: bool = False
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


def count(name: str, value: int) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name}: expected an integer, found {type(value).__name__}")
    if not 0 <= operator.index(value) < 2**32:
        raise ValueError(f"{name}: expected a count, found {value}")
    return operator.index(value)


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


@functools.cache
def pool(threads: int | None, nodes: tuple[int, ...] | None = None) -> _native.Threads:
    """All layers that ask for the same threads share them."""
    return _native.Threads(None if threads is None else count("threads", threads), nodes)


@functools.cache
def _torch_team() -> _native.Threads | None:
    try:
        library = ctypes.CDLL(sys.modules["torch"]._C.__file__)
        functions = [library[name] for name in ("GOMP_parallel", "omp_get_thread_num", "omp_get_max_threads")]
    except (OSError, AttributeError):  # A build without OpenMP.
        return None
    return _native.Threads.openmp([ctypes.cast(function, ctypes.c_void_p).value for function in functions])


def options(
    threads: int | None = None,
    precision: str = "accurate",
    isa: str = "auto",
    parts: int | None = None,
    cache: PathLike | None = None,
    quantize: str | None = None,
) -> _native.Options:
    team = _torch_team() if threads is None and "torch" in sys.modules else None
    parts = None if parts is None else count("parts", parts)
    return _native.Options(team or pool(threads), precision, isa, parts, cache, quantize)


class Loaded:
    """What is known of packed weights."""

    nbytes: int
    """Bytes of packed weights."""
    isa: str
    """The instruction set that runs."""
    weight_error: float | None
    """If the weights were quantized at load, the relative L2 error that this caused in them."""
    cache_notes: list[str]
    """A line for each hit or miss of the cache."""

    def _describe(self, native: _native.Experts | _native.Layer) -> None:
        self.nbytes, self.isa, self.weight_error, self.cache_notes = native.facts()
        for note in self.cache_notes:
            if note.startswith("cache not saved"):
                warnings.warn(note, RuntimeWarning, stacklevel=3)
