"""The weights of experts on their way to the GPU, and those that stay there."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from .. import _native
from .._arrays import borrow
from ..kt._cuda import Link, Work
from ._gpu_function import Function

# Bytes of weights in one copy. It is long beside the kernels that are launched for it, and short beside a layer.
_COPY_BYTES = 128 << 20

Upload = Callable[[], list[torch.Tensor]]
"""Starts to copy some decoded experts to the GPU, and gives the tensors that a `Function` takes."""


@dataclass
class _Slot:
    memory: torch.Tensor
    copied: Any = None
    """The event after which it may be written again."""


class Conveyor:
    """Brings packed experts to the GPU as floats. While one pinned slot is copied, the CPU fills the other."""

    def __init__(self, link: Link, dtype: torch.dtype) -> None:
        self.link, self.dtype = link, dtype
        # Our kernels write no F16.
        self._written = dtype if dtype == torch.bfloat16 else torch.float32
        self._slots: list[_Slot] = []

    def bring(self, native: _native.Experts, function: Function, ids: list[int]) -> Iterator[tuple[slice, Upload]]:
        """Decode one run of `ids` after another. Each run's upload must be started before the next is asked for."""
        shapes = function.shapes(native.shape[2])
        sizes = [rows * columns for rows, columns in shapes[:2]]
        expert_bytes = sum(sizes) * self._written.itemsize
        at_once = max(1, min(_COPY_BYTES // expert_bytes, native.shape[0]))
        self._make_room(at_once * expert_bytes)
        for first, slot in zip(range(0, len(ids), at_once), itertools.cycle(self._slots)):
            run = ids[first : first + at_once]
            if slot.copied:
                slot.copied.synchronize()
            pieces = slot.memory[: len(run) * expert_bytes].view(self._written).split([len(run) * it for it in sizes])
            readers, down = (piece.view(-1, *shape) for piece, shape in zip(pieces, shapes, strict=False))
            for place, expert in enumerate(run):
                native.decode(expert, False, borrow("gate and up", readers[place]))
                native.decode(expert, True, borrow("down", down[place]))
            biases = list(zip(*map(native.biases, run), strict=True)) if function.has_bias else []
            yield slice(first, first + len(run)), partial(self._upload, slot, [readers, down], biases)

    def _upload(self, slot: _Slot, matrices: list[torch.Tensor], biases: list[Any]) -> list[torch.Tensor]:
        # The biases are not pinned, so their copy waits for the stream. It must not wait for the matrices too.
        small = [torch.tensor(it, dtype=torch.float32, device=self.link.device) for it in biases]
        large = [it.to(self.link.device, non_blocking=True, copy=True) for it in matrices]
        slot.copied = self.link.mark()
        return [it.to(self.dtype) for it in large + small]

    def _make_room(self, size: int) -> None:
        if not self._slots or len(self._slots[0].memory) < size:
            self.close()
            with torch.inference_mode(False):
                self._slots = [_Slot(self.link.allocate(size)) for _ in range(2)]

    def close(self) -> None:
        """A model may be collected during a capture, which forbids waiting. Its slots are then left."""
        if not self._slots or self.link.is_capturing():
            return
        self.link.synchronize()
        while self._slots:
            self.link.free(self._slots.pop().memory)


class Kept:
    """The experts of a layer's first ids, held on the GPU."""

    @torch.inference_mode(False)
    def __init__(
        self,
        conveyor: Conveyor,
        native: _native.Experts,
        function: Function,
        count: int,
        record: Callable[[Work], Work],
    ) -> None:
        _, top_k, hidden = native.shape
        self._link = conveyor.link
        zeros = partial(torch.zeros, dtype=conveyor.dtype, device=self._link.device)
        tensors = [zeros(count, *shape) for shape in function.shapes(hidden)]
        for run, upload in conveyor.bring(native, function, list(range(count))):
            for whole, piece in zip(tensors, upload(), strict=True):
                whole[run] = piece

        def compute(states: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
            return function.run(tensors, states, ids.where(ids >= 0, count), weights)

        self._compute = compute
        # For one token, launching the kernels one by one would take longer than the CPU takes for these experts.
        self._token = zeros(1, hidden), zeros(1, top_k, dtype=torch.int64), zeros(1, top_k, dtype=torch.float32)
        self._replay = record(partial(compute, *self._token))

    def run(self, states: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Their share of a batch. The next call of any layer may overwrite it."""
        batch = states.to(self._token[0].dtype), ids, weights
        if len(states) > 1 or self._link.is_capturing():
            return self._compute(*batch).to(states.dtype)
        for place, tensor in zip(self._token, batch, strict=True):
            place.copy_(tensor)
        return self._replay().to(states.dtype)


class Sent:
    """Experts that go to the GPU for one batch.

    The constructor takes the CPU's threads, which decode the weights. `finish` does not, so the CPU can run other
    experts during the last upload.
    """

    def __init__(
        self,
        conveyor: Conveyor,
        native: _native.Experts,
        function: Function,
        loads: dict[int, int],
        batch: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    ) -> None:
        """`loads` has each expert's count of tokens, by rising id. In `batch`, all other ids are past the last."""
        self._function, self._dtype = function, conveyor.dtype
        self._states, ids, self._weights = batch
        self._edges = [0, *itertools.accumulate(loads.values())]
        # The pairs of a token and an expert, by their experts, and the place in `loads` of each pair's expert.
        ids, pairs = ids.flatten().sort(stable=True)
        self._pairs, self._places = pairs, torch.searchsorted(ids.new_tensor(list(loads)), ids)
        self._outputs = self._states.new_zeros(len(pairs), self._states.shape[1])
        for run, upload in conveyor.bring(native, function, list(loads)):
            if run.stop < len(loads):
                self._multiply(run, upload)
        self._last = run, upload

    def _multiply(self, run: slice, upload: Upload) -> None:
        tensors, own = upload(), slice(self._edges[run.start], self._edges[run.stop])
        pairs = self._pairs[own]
        batch = (
            self._states[pairs // self._weights.shape[1]].to(self._dtype),
            self._places[own, None] - run.start,
            self._weights.flatten()[pairs, None],
        )
        self._outputs[pairs] = self._function.run(tensors, *batch).to(self._outputs.dtype)

    def finish(self) -> torch.Tensor:
        """Their share of the batch."""
        self._multiply(*self._last)
        return self._outputs.view(*self._weights.shape, -1).sum(1)
