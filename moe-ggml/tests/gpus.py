"""Real devices of ggml's that need no GPU: RPC on loopback, or else Vulkan on Mesa's software driver."""

import ctypes
from ctypes import CFUNCTYPE, c_bool, c_int, c_size_t

import host
import pytest
from ggml import Pointer, call, fields, has, library

# The places of some functions in ggml's structs, in words.
OFFLOAD_OP, GRAPH_COMPUTE = 11, 13
Compute = CFUNCTYPE(c_int, Pointer, Pointer)


def slot(struct, place):
    return ctypes.c_void_p.from_address(struct.value + 8 * place)


def operation(node):
    return call("op_name", fields(node).op, returns=ctypes.c_char_p)


@CFUNCTYPE(c_bool, Pointer, Pointer)
def wants_uploads(_, node):
    """RPC asks for no uploads. This stands in for the answer of CUDA and Vulkan to a long batch."""
    return operation(node) != b"GET_ROWS"


@CFUNCTYPE(c_bool, *[Pointer] * 5)
def upload_experts(backend, original, copy, split, _):
    if operation(call("graph_node", split, 0)) != b"MUL_MAT_ID":
        return False
    size = call("nbytes", original, returns=c_size_t)
    call("backend_tensor_set_async", backend, copy, Pointer(fields(original).data), 0, size)
    return True


class Gpu:
    def __init__(self, rpc_server):
        library()
        if rpc_server:
            registry = call("backend_rpc_add_server", rpc_server.encode())
            self.device = call("backend_reg_dev_get", registry, 0)
            if not slot(self.device, OFFLOAD_OP):
                slot(self.device, OFFLOAD_OP).value = ctypes.cast(wants_uploads, ctypes.c_void_p).value
                call("backend_register", registry)
                # llama.cpp asks the CPU's registry for such a function as it loads a model.
                cpu = call("backend_dev_backend_reg", call("backend_dev_by_type", 0))
                call("backend_reg_get_proc_address", cpu, b"ggml_backend_dev_get_extra_bufts")
        elif host.HAS_VULKAN:
            self.device = call("backend_dev_by_name", b"Vulkan0")
        else:
            pytest.skip("this host has neither RPC nor Vulkan with Mesa's software driver")
        # It gets the count of the graphs within the scheduler's own, and says whether the next is to fail.
        self.fails = lambda count: False
        self.inner_graphs = 0

    def start(self):
        backend = call("backend_dev_init", self.device, None)
        compute, depth = Compute(slot(backend, GRAPH_COMPUTE).value), []

        def count_or_fail(backend, graph):
            if depth:
                self.inner_graphs += 1
                if self.fails(self.inner_graphs):
                    return -1
            depth.append(None)
            status = compute(backend, graph)
            depth.pop()
            return status

        self.compute = Compute(count_or_fail)
        slot(backend, GRAPH_COMPUTE).value = ctypes.cast(self.compute, ctypes.c_void_p).value
        return backend

    def upload_as_llama_cpp_does(self, scheduler):
        """In older versions the scheduler does that itself."""
        if has("backend_sched_set_copy_callback"):
            call("backend_sched_set_copy_callback", scheduler, upload_experts, None)
