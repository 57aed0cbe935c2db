"""The options that every loader takes, and the threads that they stand for."""

import ctypes
import functools
import os
import sys
from typing import TypeAlias

from . import _native
from ._spec import count

PathLike: TypeAlias = str | os.PathLike[str]


@functools.cache
def _pool(threads: int | None, nodes: tuple[int, ...] | None, is_pinned: bool) -> _native.Threads:
    """All layers that ask for the same threads share them."""
    return _native.Threads(None if threads is None else count("threads", threads), nodes, is_pinned)


@functools.cache
def _torch_team() -> _native.Threads | None:
    try:
        torch = ctypes.CDLL(sys.modules["torch"]._C.__file__)
        # As for PyTorch's own calls, a preloaded runtime such as libiomp5 comes before the one that it ships.
        runtime = ctypes.CDLL(None) if hasattr(ctypes.CDLL(None), "GOMP_parallel") else torch
        functions = [runtime["GOMP_parallel"], runtime["omp_get_thread_num"], torch["_ZN2at15get_num_threadsEv"]]
    except (OSError, AttributeError):  # A build without OpenMP.
        return None
    return _native.Threads.openmp([ctypes.cast(function, ctypes.c_void_p).value for function in functions])


def threads_beside_gpu(nodes: tuple[int, ...] | None = None) -> int:
    """One core is left to the thread that feeds the GPU, which spins while it waits."""
    return max(1, _native.default_threads(nodes) - 1)


def usual_threads() -> _native.Threads:
    """PyTorch's if that has been imported, and otherwise one for each core."""
    team = _torch_team() if "torch" in sys.modules else None
    return team or _pool(None, None, False)


def options(
    threads: int | None = None,
    precision: str = "accurate",
    isa: str = "auto",
    parts: int | None = None,
    cache: PathLike | None = None,
    quantize: str | None = None,
    pin_threads: bool = False,
    scratch_budget_mib: int | None = None,
    widen_codebooks: bool = False,
    nodes: tuple[int, ...] | None = None,
) -> _native.Options:
    parts = None if parts is None else count("parts", parts)
    budget = None if scratch_budget_mib is None else count("scratch_budget_mib", scratch_budget_mib) << 20
    pool = usual_threads() if threads is None and not pin_threads else _pool(threads, nodes, pin_threads)
    return _native.Options(pool, precision, isa, parts, cache, quantize, budget, widen_codebooks)
