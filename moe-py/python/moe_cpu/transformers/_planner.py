"""Has the native planner divide long batches, and tells it their times without waiting for the GPU."""

import time
from dataclasses import dataclass
from typing import Any

from .. import _native
from ..kt._cuda import Link


@dataclass
class _Timing:
    """What is known of the latest batch."""

    division: _native.Division
    cpu: _native.Registration
    start: float
    # The GPU's events, before its first upload, after its last product, and after the whole batch.
    started: Any
    multiplied: Any = None
    ended: Any = None
    decoding_seconds: float = 0


class Planner:
    """The layers of a model share it. For each batch, `divide` and then each `note_` method is called in order."""

    def __init__(self, link: Link, gpu_share: float | None) -> None:
        self._link, self.divider = link, _native.Divider(gpu_share)
        self._latest: _Timing | None = None

    def divide(
        self, loads: list[int], expert_bytes: int, batch_bytes: int, cpu: _native.Registration
    ) -> _native.Division:
        """Reading `loads` has waited for the GPU, so the batch before has ended, and its times are there to learn."""
        if (latest := self._latest) and latest.ended:
            latest.ended.synchronize()
            of_gpu, total = (latest.started.elapsed_time(it) / 1e3 for it in (latest.multiplied, latest.ended))
            self.divider.learn(latest.division, latest.decoding_seconds, of_gpu, latest.cpu.seconds, total)
        division = self.divider.divide(loads, expert_bytes, batch_bytes)
        self._latest = _Timing(division, cpu, time.perf_counter(), self._link.mark())
        return division

    def note_decoded(self) -> None:
        """The CPU's threads have decoded all of the GPU's experts."""
        assert self._latest
        self._latest.decoding_seconds = time.perf_counter() - self._latest.start

    def note_multiplied(self) -> None:
        """All products of those experts are on the GPU's stream."""
        assert self._latest
        self._latest.multiplied = self._link.mark()

    def note_ended(self) -> None:
        """The batch's whole result is on the GPU's stream."""
        assert self._latest
        self._latest.ended = self._link.mark()

    def forget(self) -> None:
        """An undivided batch is to run. The CPU keeps only the time of a layer's latest batch."""
        self._latest = None
