"""Chooses whether the CPU runs a batch's experts, or sends their weights to the GPU."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch

# Up to here the CPU reads the weights as fast as it could send them.
_ALWAYS_CPU = 128
# The calls of a band that time the CPU. The next of each times the GPU. The first ones allocate and load kernels, and
# any may meet a busy machine, so later ones can put a wrong choice right.
_TRIALS = (0, 2, 12, 48, 192, 768)

Side = Callable[[], torch.Tensor]


@dataclass
class _Band:
    """The best times for lengths within half an octave. Sending takes about as long at any length."""

    calls: int = 0
    cpu_token_seconds: float = math.inf
    gpu_seconds: float = math.inf


class Sides:
    """The layers of a model share it."""

    def __init__(self, gpu_from: int | None, synchronize: Callable[[], None]) -> None:
        """`gpu_from` fixes the count of tokens from which the GPU is taken. 0 is never."""
        self._gpu_from, self._synchronize = gpu_from, synchronize
        self._bands: defaultdict[int, _Band] = defaultdict(_Band)

    def run(self, tokens: int, on_cpu: Side, on_gpu: Side) -> torch.Tensor:
        if self._gpu_from is not None:
            return on_gpu() if 0 < self._gpu_from <= tokens else on_cpu()
        if tokens <= _ALWAYS_CPU:
            return on_cpu()
        band = self._bands[round(2 * math.log2(tokens))]
        call, band.calls = band.calls, band.calls + 1
        if call in _TRIALS:
            output, seconds = self._time(on_cpu)
            band.cpu_token_seconds = min(band.cpu_token_seconds, seconds / tokens)
        elif call - 1 in _TRIALS:
            output, seconds = self._time(on_gpu)
            band.gpu_seconds = min(band.gpu_seconds, seconds)
        else:
            output = on_gpu() if band.gpu_seconds < tokens * band.cpu_token_seconds else on_cpu()
        return output

    def _time(self, side: Side) -> tuple[torch.Tensor, float]:
        self._synchronize()
        start = time.perf_counter()
        output = side()
        self._synchronize()
        return output, time.perf_counter() - start
