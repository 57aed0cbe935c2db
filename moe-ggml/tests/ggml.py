"""Graphs on the host's libggml, through ctypes. Shapes are NumPy's, with the innermost dimension last."""

import ctypes
import functools
import math
from ctypes import c_bool, c_char_p, c_float, c_int, c_int32, c_int64, c_size_t, c_void_p

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from host import PLUGIN, PREFIX

# What a buffer is used for.
ANY, WEIGHTS = 0, 1
GRAPH_NODES = 2048


class Pointer(c_void_p):
    """ctypes leaves a subclass as it is, where it would turn a plain pointer into an int."""


class ContextSettings(ctypes.Structure):
    _fields_ = [("bytes", c_size_t), ("memory", c_void_p), ("holds_no_data", c_bool)]


class Fields(ctypes.Structure):
    """The start of a `ggml_tensor`."""

    _fields_ = [
        ("type_to_strides", c_int64 * 10),
        ("op", c_int32),
        ("parameters", c_int32 * 16),
        ("flags", c_int32),
        ("sources", c_void_p * 10),
        ("view", c_void_p * 2),
        ("data", c_void_p),
    ]


def fields(tensor):
    return Fields.from_address(tensor.value)


@functools.cache
def library():
    """With the plug-in loaded, after the CPU's backend."""
    loaded = ctypes.CDLL(str(PREFIX / "lib/libggml.so"))
    if not loaded.ggml_backend_reg_count():
        loaded.ggml_backend_load_all()
    loaded.ggml_backend_load.restype = Pointer
    assert loaded.ggml_backend_load(PLUGIN.encode())
    return loaded


def has(function):
    return hasattr(library(), f"ggml_{function}")


def has_amx():
    return has("cpu_has_amx_int8") and bool(call("cpu_has_amx_int8", returns=c_int))


def call(name, *arguments, returns=Pointer):
    """On 64-bit Linux an integer of any width goes in one register, so each is passed as 64 bits."""
    widths = {int: c_int64, float: c_float, bytes: c_char_p}
    function = library()[f"ggml_{name}"]
    function.restype = returns
    return function(*(widths.get(type(value), lambda same: same)(value) for value in arguments))


def address(array):
    return Pointer(array.ctypes.data)


def quantize(values, kind):
    """ggml's bytes for float32 values, and the float64 weights that the `gguf` package reads from them."""
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    width = values.shape[-1]
    blocks = np.zeros((*values.shape[:-1], width // size * block_bytes), np.uint8)
    importance = np.ones(width, np.float32)
    rows = values.size // width
    call("quantize_chunk", int(kind), address(values), address(blocks), 0, rows, width, address(importance))
    return blocks, gguf.dequantize(blocks, kind).astype(np.float64)


def write(tensor, array):
    array = np.ascontiguousarray(array)
    call("backend_tensor_set", tensor, address(array), 0, array.nbytes)


def read(tensor):
    found = np.empty(call("nelements", tensor, returns=c_int64), np.float32)
    call("backend_tensor_get", tensor, address(found), 0, found.nbytes)
    return found


class Graph:
    """Any other method makes the node of ggml's function of that name."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.contexts, self.buffers, self.inputs = [], [], []
        self.context = self.new_context()
        self.graph = call("new_graph", self.context)

    def __getattr__(self, name):
        return functools.partial(call, name, self.context)

    def new_context(self):
        self.contexts.append(call("init", ContextSettings(4 << 20, None, True)))
        return self.contexts[-1]

    def empty(self, kind, shape, context=None):
        return call("new_tensor", context or self.context, int(kind), len(shape), address_of_shape(shape))

    def constant(self, kind, shape, data, usage=WEIGHTS):
        context = self.new_context()
        tensor = self.empty(kind, shape, context)
        self.buffers.append(call("backend_alloc_ctx_tensors_from_buft", context, call("backend_cpu_buffer_type")))
        call("backend_buffer_set_usage", self.buffers[-1], usage)
        write(tensor, data)
        return tensor

    def constant_in(self, memory, kind, values):
        """A weight in borrowed memory, as those of a mapped file are."""
        start = Pointer(memory.ctypes.data + -memory.ctypes.data % 64)
        self.buffers.append(call("backend_cpu_buffer_from_ptr", start, memory.nbytes - 64))
        call("backend_buffer_set_usage", self.buffers[-1], WEIGHTS)
        tensor = self.empty(kind, values.shape, self.new_context())
        call("backend_tensor_alloc", self.buffers[-1], tensor, start)
        write(tensor, values)
        return tensor

    def table(self, values):
        return self.constant(Type.F32, values.shape, values)

    def normals(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def weight(self, kind, *shape):
        """A random tensor, and its values."""
        blocks, values = quantize(self.normals(*shape) / np.float32(math.sqrt(shape[-1])), kind)
        return self.constant(kind, shape, blocks), values

    def input(self, array):
        tensor = self.empty(Type.I32 if array.dtype == np.int32 else Type.F32, array.shape)
        call("set_input", tensor)
        self.inputs.append((tensor, array))
        return tensor

    def expand(self, node):
        call("build_forward_expand", self.graph, node)
        return node

    def try_run(self, *outputs, threads=2, change=None, gpu=None):
        """The outputs' values, or None if the graph fails. It is scheduled as llama.cpp would have it.

        With `change`, the graph runs twice, and that function is called between the runs. `gpu` is a `gpus.Gpu`.
        """
        for output in outputs:
            call("set_output", self.expand(output))
        cpu = call("backend_init_by_type", 0, None)
        set_threads(cpu, threads)
        backends = [gpu.start(), cpu] if gpu else [cpu]
        scheduler = call("backend_sched_new", (Pointer * 2)(*backends), None, len(backends), GRAPH_NODES, 0, 1)
        if gpu:
            gpu.upload_as_llama_cpp_does(scheduler)
        assert call("backend_sched_alloc_graph", scheduler, self.graph, returns=c_bool)

        def compute():
            for tensor, array in self.inputs:
                write(tensor, array)
            return call("backend_sched_graph_compute", scheduler, self.graph, returns=c_int)

        has_failed = compute()
        if change:
            change()
            has_failed |= compute()
        values = None if has_failed else [read(output) for output in outputs]
        call("backend_sched_free", scheduler)
        for backend in backends:
            call("backend_free", backend)
        return values

    def run(self, output, **options):
        [values] = self.try_run(output, **options)
        return values

    def close(self):
        while self.buffers:
            call("backend_buffer_free", self.buffers.pop())
        while self.contexts:
            call("free", self.contexts.pop())

    __del__ = close


def address_of_shape(shape):
    return (c_int64 * len(shape))(*reversed(shape))


def set_threads(backend, count):
    registry = call("backend_dev_backend_reg", call("backend_get_device", backend))
    function = call("backend_reg_get_proc_address", registry, b"ggml_backend_set_n_threads")
    ctypes.CFUNCTYPE(None, Pointer, c_int)(function.value)(backend, count)
