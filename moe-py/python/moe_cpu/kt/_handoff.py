"""The stream's side of the exchange with the CPU. ``docs/hybrid.md`` describes the protocol.

Flags are never freed, and neither is a layer or a buffer that a graph has captured, so a graph can always be replayed.
Buffers come in powers of two and are shared by all layers, which keeps their total small.
"""

import atexit
import ctypes
import os
from collections import defaultdict
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from .. import _native
from ._cuda import Link

DTYPES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}
_FLAG_PITCH = 64


@dataclass(eq=False)
class _Buffer:
    input: torch.Tensor
    output: torch.Tensor
    result: torch.Tensor
    """The output's copy on the device."""
    stream: Any = None
    """The stream that used it last, outside a capture."""
    captured: bool = False


_Key = tuple[Link, int, int, int, int, torch.dtype]
_FREE: defaultdict[_Key, list[_Buffer]] = defaultdict(list)
_FLAGS: defaultdict[Link, list[int]] = defaultdict(list)
_CAPTURED: set["Channel"] = set()
_PROCESS = os.getpid()


# Exports must end before the host's buffers go.
atexit.register(_native.sync_exports)


@atexit.register
def _finish() -> None:
    """Let streams run out before the poller ends, and end it before the driver goes."""
    if _FLAGS and os.getpid() == _PROCESS:
        _native.drain()
        try:
            for link in _FLAGS:
                link.synchronize()
        finally:
            _native.stop()


def release_buffers() -> None:
    """Free the buffers that are neither in use nor captured."""
    for (link, *_), buffers in _FREE.items():
        link.synchronize()
        for buffer in [buffer for buffer in buffers if not buffer.captured]:
            buffers.remove(buffer)
            link.free(buffer.input)
            link.free(buffer.output)


def view_of(mask: _native.Mask, ids: int) -> torch.Tensor:
    """A tensor of booleans on the mask's own bytes, which it keeps alive."""
    memory = (ctypes.c_uint8 * ids).from_address(mask.address)
    memory.owner = mask  # type: ignore[attr-defined]
    with torch.inference_mode(False):
        return torch.frombuffer(memory, dtype=torch.bool)


class Channel:
    """One layer's exchange with one device. It carries one batch at a time."""

    def __init__(self, link: Link, cpu_layer: _native.CpuLayer, layer: int, callbacks: bool) -> None:
        global _PROCESS
        _PROCESS = os.getpid()
        if not _FLAGS[link]:
            page = link.allocate(4096).data_ptr()
            _FLAGS[link] += range(page, page + 4096, _FLAG_PITCH)
        self.link, self._flag, self._parity = link, _FLAGS[link].pop(), layer % 2
        self.registration = _native.Registration(cpu_layer, self._flag)
        self._callbacks = _native.callbacks() if callbacks or not link.has_memory_operations else None
        self._numbers: WeakKeyDictionary[_Buffer, int] = WeakKeyDictionary()
        self._pending: tuple[_Key, _Buffer, int, Any] | None = None
        self._stream: Any = None

    def submit(self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> None:
        link, (tokens, width), top_k = self.link, hidden.shape, ids.shape[1]
        capacity, stream = 1 << (tokens - 1).bit_length(), link.stream()
        # As in kt-kernel, neighbouring layers never share a result.
        key = link, self._parity, capacity, width, top_k, hidden.dtype
        if _FREE[key]:
            buffer = _FREE[key].pop()
        else:
            size = capacity * width * hidden.element_size()
            with torch.inference_mode(False):
                output = link.allocate(size).view(hidden.dtype).view(capacity, width)
                result = torch.empty_like(output, device=hidden.device)
                buffer = _Buffer(link.allocate(12 * capacity * top_k + size), output, result)
        if buffer not in self._numbers:
            number = min(set(range(len(self._numbers) + 1)) - set(self._numbers.values()))
            memory = [(tensor.data_ptr(), tensor.nbytes) for tensor in (buffer.input, buffer.output)]
            self.registration.set_buffer(number, memory[0], memory[1], capacity, DTYPES[hidden.dtype])
            self._numbers[buffer] = number
        if link.is_capturing():
            _CAPTURED.add(self)
            buffer.captured = True
        else:
            for earlier in {buffer.stream, self._stream} - {None, stream}:
                link.follow(earlier)
        link.send([ids.to(torch.int64), weights.to(torch.float32), hidden], buffer.input)
        request = self._numbers[buffer] << 24 | tokens
        if self._callbacks:
            link.call(self._callbacks[0], self.registration.number << 32 | request)
        else:
            link.write(self._flag, request)
        self._pending = key, buffer, tokens, stream

    def sync(self) -> torch.Tensor:
        assert self._pending
        link, (key, buffer, tokens, submitted), self._pending = self.link, self._pending, None
        if submitted != link.stream():
            link.follow(submitted)
        if self._callbacks:
            link.call(self._callbacks[1], self.registration.number << 32)
        else:
            link.wait(self._flag)
        link.receive(buffer.output[:tokens], buffer.result[:tokens])
        if not link.is_capturing():
            buffer.stream = self._stream = link.stream()
        _FREE[key].append(buffer)
        return buffer.result[:tokens]

    def close(self) -> None:
        """Leave the poller once the work in flight is done, unless a graph may still need this layer."""
        if self in _CAPTURED or self.link.is_capturing():
            _CAPTURED.add(self)
        elif os.getpid() == _PROCESS:
            if self._pending:
                with self.link.on(None):
                    self.sync()
            self.link.synchronize()
            self.registration.close()
            _FLAGS[self.link].append(self._flag)
