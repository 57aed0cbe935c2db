"""The few calls of the CUDA driver that the hand-off needs. The driver is loaded at run time; no toolkit is used."""

import ctypes
import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from types import SimpleNamespace

import torch

_PORTABLE_AND_MAPPED = 1 | 2
_WAIT_FOR_EQUAL = 1
_RELAXED_CAPTURE = 2
# Up to this many bytes are moved by a kernel, which starts sooner than a copy engine does.
_SMALL = 64 << 10

Work = Callable[[], torch.Tensor]


@contextmanager
def _without_collection() -> Iterator[None]:
    """Collecting a dropped model frees its graphs, which would spoil a capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Link:
    """One GPU. Work goes on the stream that `on` has made current."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._driver = device, ctypes.CDLL("libcuda.so.1")
        self.has_memory_operations = self._probe()

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {code}")

    @contextmanager
    def _outside_capture(self) -> Iterator[None]:
        """Allow calls that a graph capture in progress would otherwise take for mistakes."""
        mode = c_int(_RELAXED_CAPTURE)
        self._call("cuThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            self._call("cuThreadExchangeStreamCaptureMode", byref(mode))

    def _probe(self) -> bool:
        """Try a write and a wait on a stream of their own. Drivers differ in whether they allow them."""
        with self._outside_capture(), self.on(torch.cuda.Stream(self.device).cuda_stream):
            flag = self.allocate(4).data_ptr()
            try:
                self.write(flag, 0)
                self.wait(flag)
            except (AttributeError, RuntimeError):
                return False
        return True

    @contextmanager
    def on(self, handle: int | None) -> Iterator[None]:
        stream = torch.cuda.current_stream(self.device)
        if handle is not None and handle != stream.cuda_stream:
            stream = (
                torch.cuda.ExternalStream(handle, self.device) if handle else torch.cuda.default_stream(self.device)
            )
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            self._make_context_current()
            yield

    def _make_context_current(self) -> None:
        """PyTorch does this only once it has made a call of its own on the thread."""
        context = c_void_p()
        self._call("cuCtxGetCurrent", byref(context))
        if not context:
            self._call("cuDevicePrimaryCtxRetain", byref(context), self.device.index)
            self._call("cuCtxSetCurrent", context)

    def stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self.device)

    def _handle(self) -> c_void_p:
        return c_void_p(self.stream().cuda_stream)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def follow(self, earlier: torch.cuda.Stream) -> None:
        self.stream().wait_stream(earlier)

    def allocate(self, size: int) -> torch.Tensor:
        """Pinned bytes that the GPU reaches at the same address."""
        address = c_void_p()
        with self._outside_capture():
            self._call("cuMemHostAlloc", byref(address), c_size_t(size), c_uint(_PORTABLE_AND_MAPPED))
        memory = torch.frombuffer((ctypes.c_uint8 * size).from_address(address.value or 0), dtype=torch.uint8)
        return memory.zero_()

    def free(self, memory: torch.Tensor) -> None:
        with self.on(None):
            self._call("cuMemFreeHost", c_void_p(memory.data_ptr()))

    def _mapped(self, host: torch.Tensor) -> torch.Tensor:
        """Pinned memory as a CUDA tensor, for kernels to reach directly."""
        interface = {"data": (host.data_ptr(), False), "shape": (host.nbytes,), "typestr": "|u1", "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self.device)

    def send(self, tensors: list[torch.Tensor], host: torch.Tensor) -> None:
        """Copy the bytes of `tensors`, one after the other, to the start of `host`."""
        pieces = [tensor.contiguous().view(-1).view(torch.int16) for tensor in tensors]
        host = host[: sum(piece.nbytes for piece in pieces)].view(torch.int16)
        if host.nbytes <= _SMALL:
            torch.cat(pieces, out=self._mapped(host).view(torch.int16))
        else:
            for piece, place in zip(pieces, host.split([len(piece) for piece in pieces]), strict=True):
                place.copy_(piece, non_blocking=True)

    def receive(self, host: torch.Tensor, tensor: torch.Tensor) -> None:
        if host.nbytes <= _SMALL:
            torch.mul(self._mapped(host).view(host.dtype).view(host.shape), 1, out=tensor)
        else:
            tensor.copy_(host, non_blocking=True)

    def write(self, flag: int, value: int) -> None:
        self._call("cuStreamWriteValue32_v2", self._handle(), c_uint64(flag), c_uint(value), c_uint(0))

    def wait(self, flag: int) -> None:
        """Hold the stream until the flag is zero."""
        self._call("cuStreamWaitValue32_v2", self._handle(), c_uint64(flag), c_uint(0), c_uint(_WAIT_FOR_EQUAL))

    def call(self, function: int, argument: int) -> None:
        self._call("cuLaunchHostFunc", self._handle(), c_void_p(function), c_void_p(argument))

    def recorder(self) -> Callable[[Work], Work]:
        """A function that captures some work, and gives one that replays it.

        Its graphs share their memory, so a result must be used before the next replay of any.
        """
        pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream(self.device)

        def record(work: Work) -> Work:
            # Libraries set themselves up for a stream in their first call on it.
            stream.wait_stream(self.stream())
            with torch.cuda.stream(stream):
                work()
            graph = torch.cuda.CUDAGraph()
            with _without_collection(), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                result = work()

            def replay() -> torch.Tensor:
                graph.replay()
                return result

            return replay

        return record

    def mark(self) -> torch.cuda.Event:
        """An event after all work so far, which keeps its time."""
        return self.stream().record_event(torch.cuda.Event(enable_timing=True))  # type: ignore[no-any-return]

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)


@functools.cache
def link_to(device: torch.device) -> Link:
    # A build for ROCm calls its devices "cuda" too.
    if torch.version.hip:
        raise NotImplementedError(f"{device} is an AMD GPU under ROCm; moe_cpu's hand-off needs NVIDIA's driver")
    if not torch.cuda.is_available():
        raise RuntimeError(f"{device}: PyTorch finds no NVIDIA GPU")
    return Link(device)
