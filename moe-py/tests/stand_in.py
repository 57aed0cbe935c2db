"""A thread that stands in for a CUDA stream, behind the interface of `moe_cpu.kt._cuda.Link`."""

import contextlib
import ctypes
import queue
import threading
import time
from types import SimpleNamespace

import torch


class StandIn:
    # Flags are polled for as long as the process lives.
    memory = []
    device = torch.device("cpu")

    def __init__(self, has_memory_operations):
        self.has_memory_operations, self.queue, self.graph, self.freed = has_memory_operations, queue.Queue(), None, 0
        threading.Thread(target=self.work, daemon=True).start()

    def work(self):
        while True:
            self.queue.get()()
            self.queue.task_done()

    def enqueue(self, operation):
        (self.queue.put if self.graph is None else self.graph.append)(operation)

    @contextlib.contextmanager
    def capture(self):
        self.graph = []
        yield self.graph
        self.graph = None

    def replay(self, graph):
        for operation in graph:
            self.queue.put(operation)
        self.synchronize()

    def on(self, handle):
        return contextlib.nullcontext()

    def stream(self):
        return self

    def is_capturing(self):
        return self.graph is not None

    def allocate(self, size):
        self.memory.append(torch.zeros(size, dtype=torch.uint8))
        return self.memory[-1]

    def free(self, memory):
        self.freed += 1
        memory.view(torch.uint8).fill_(255)

    def send(self, tensors, host):
        def copy():
            joined = torch.cat([tensor.reshape(-1).view(torch.uint8) for tensor in tensors])
            host[: len(joined)] = joined

        self.enqueue(copy)

    def receive(self, host, tensor):
        self.enqueue(lambda: tensor.copy_(host))

    def write(self, flag, value):
        self.enqueue(lambda: setattr(ctypes.c_uint32.from_address(flag), "value", value))

    def wait(self, flag):
        def wait():
            while ctypes.c_uint32.from_address(flag).value:
                time.sleep(0)

        self.enqueue(wait)

    def call(self, function, argument):
        self.enqueue(lambda: ctypes.CFUNCTYPE(None, ctypes.c_size_t)(function)(argument))

    def synchronize(self):
        self.queue.join()


class InStep(StandIn):
    """For a host that computes between its calls. Its operators run at once on CPU tensors, so ours must too."""

    def __init__(self):
        self.has_memory_operations, self.graph, self.freed = True, None, 0

    def enqueue(self, operation):
        operation()

    def recorder(self):
        return lambda work: work

    def mark(self):
        now = time.perf_counter()
        return SimpleNamespace(synchronize=self.synchronize, at=now, elapsed_time=lambda end: 1e3 * (end.at - now))

    def synchronize(self):
        pass
