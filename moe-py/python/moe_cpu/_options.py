"""The options that every loader takes, and the threads that they stand for."""

import ctypes
import dataclasses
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """How a layer is loaded and run. Every loader takes these fields as keywords."""

    threads: int | None = None
    """The size of a pool of our own. By default, work runs on PyTorch's threads if that has been imported, and
    otherwise on one thread for each core. PyTorch's threads get no NUMA placement."""
    precision: str = "accurate"
    """Either "accurate", or "fast" for 8-bit activations with integer weights."""
    isa: str = "auto"
    """auto, portable, avx2, avx-vnni, avx512 or amx."""
    parts: int | None = None
    """Cut each expert into this many parts. The default is one for each NUMA node."""
    pin_threads: bool = False
    """Use a pool of our own, with each thread pinned to a core."""
    scratch_budget_mib: int | None = None
    """Cut long batches into chunks whose buffers fit in this. The default is 240."""
    quantize: str | None = None
    """Either "int8" or "int4", to shrink float, FP8 or FP4 weights as they load."""
    widen_codebooks: bool = False
    """Hold GGUF's IQ1, IQ2 and IQ3 types in 4.3 or 4.6 bits, which is faster."""
    cache: PathLike | None = None
    """A folder in which to keep packed weights."""

    def resolve(self, nodes: tuple[int, ...] | None = None) -> _native.Options:
        """Check the options, and start any pool: on these NUMA `nodes`, if some are named."""
        parts = None if self.parts is None else count("parts", self.parts)
        mib = self.scratch_budget_mib
        budget = None if mib is None else count("scratch_budget_mib", mib) << 20
        is_usual = self.threads is None and not self.pin_threads
        pool = usual_threads() if is_usual else _pool(self.threads, nodes, self.pin_threads)
        return _native.Options(
            pool, self.precision, self.isa, parts, self.cache, self.quantize, budget, self.widen_codebooks
        )
