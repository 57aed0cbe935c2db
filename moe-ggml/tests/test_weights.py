"""Which tensors the plug-in takes, how it keeps them, and lone products with them."""

import ctypes
import sys

import ggml
import host
import numpy as np
import pytest
from ggml import Graph, call
from gguf import GGMLQuantizationType as Type
from host import Counts, counts, error

TYPES = """F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 IQ4_NL MXFP4 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_XS
    IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S""".split()
# The outputs do not fill their last panel.
EXPERTS, OUTPUTS, INPUTS = SHAPE = 3, 20, 512
BUDGET = 5e-3


def check_product(graph, tensor, matrices, rows_per_token=1):
    ids = graph.rng.integers(0, EXPERTS, (7, 2), np.int32)
    x = graph.normals(7, rows_per_token, INPUTS)
    got = graph.run(graph.mul_mat_id(tensor, graph.input(x), graph.input(ids)))
    assert error(got, matrices[ids] @ x[..., None]) <= BUDGET


@pytest.mark.parametrize("name", TYPES)
def test_each_type_is_packed_multiplied_and_given_back(capfd, name):
    graph = Graph()
    blocks, matrices = ggml.quantize(graph.normals(*SHAPE), Type[name])
    tensor = graph.constant(Type[name], SHAPE, blocks, ggml.our_memory)
    original = blocks.ravel()
    assert np.array_equal(ggml.read(tensor, np.uint8), original)
    # This run crosses from one expert to the next.
    first = original.size // EXPERTS - 37
    assert np.array_equal(ggml.read(tensor, np.uint8, first, 101), original[first : first + 101])
    check_product(graph, tensor, matrices, rows_per_token=2)
    assert counts(capfd.readouterr().err) == Counts(expert_products=1)


@pytest.mark.parametrize("shape", [(1,), (33,), (2, 3, 4)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_dense_product(capfd, shape, is_transposed):
    graph = Graph()
    tensor, matrix = graph.weight(Type.Q6_K, OUTPUTS, INPUTS)
    x = graph.normals(*shape, INPUTS)
    node = graph.transpose(graph.input(x.swapaxes(-1, -2))) if is_transposed else graph.input(x)
    assert error(graph.run(graph.mul_mat(tensor, node)), x @ matrix.T) <= BUDGET
    assert counts(capfd.readouterr().err) == Counts(dense_products=1)


def test_a_weight_that_is_written_again_is_packed_again(capfd):
    graph = Graph()
    tensor, _ = graph.weight(Type.Q4_0, *SHAPE)
    blocks, matrices = ggml.quantize(graph.normals(*SHAPE), Type.Q4_0)
    ggml.write(tensor, blocks)
    check_product(graph, tensor, matrices)
    assert counts(capfd.readouterr().err) == Counts(expert_products=1)


def test_a_weight_that_is_written_in_part_goes_to_ggml(capfd):
    graph = Graph()
    tensor, matrices = graph.weight(Type.F32, *SHAPE)
    new = graph.normals(OUTPUTS, INPUTS)
    ggml.write(tensor, new, offset=new.nbytes)
    matrices[1] = new
    check_product(graph, tensor, matrices)
    said = capfd.readouterr().err
    assert counts(said) == Counts(nodes_on_host=1) and "left to ggml's kernels" in said


def test_a_weight_that_cannot_be_packed_goes_to_ggml(capfd):
    graph = Graph()
    matrices = graph.normals(*SHAPE)
    matrices[0, 0, 0] = np.inf
    tensor = graph.constant(Type.F32, SHAPE, matrices, ggml.our_memory)
    assert np.array_equal(ggml.read(tensor), matrices.ravel())
    x = graph.normals(1, 1, INPUTS)
    got = graph.run(graph.mul_mat_id(tensor, graph.input(x), graph.input(np.zeros((1, 1), np.int32))))
    assert np.isinf(got[0]) and error(got[1:], matrices[0, 1:] @ x[0, 0]) <= BUDGET
    assert "left to ggml's kernels" in capfd.readouterr().err


def is_taken(name, kind, shape):
    """Asks as llama.cpp does: about a product whose weight has an empty buffer of our type."""
    graph = Graph()
    weight = call("set_name", graph.empty(kind, shape), name.encode())
    graph.buffers.append(call("backend_buft_alloc_buffer", ggml.our_memory(), 0))
    # A tensor's second word is its buffer.
    ctypes.cast(weight, ctypes.POINTER(ggml.Pointer))[1] = graph.buffers[-1]
    if len(shape) == 3:
        node = graph.mul_mat_id(weight, graph.empty(Type.F32, (512, 2, shape[-1])), graph.empty(Type.I32, (512, 2)))
    else:
        node = graph.mul_mat(weight, graph.empty(Type.F32, (512, shape[-1])))
    return call("backend_dev_supports_op", ggml.device(), node, returns=ctypes.c_bool)


def test_a_type_that_we_lack_is_declined_and_named(capfd):
    graph = Graph()
    assert is_taken("blk.0.ffn_gate_exps.weight", Type.Q4_0, SHAPE)
    assert not is_taken("blk.0.ffn_up_exps.weight", Type.TQ2_0, SHAPE)
    check_product(graph, *graph.weight(Type.Q4_0, *SHAPE))
    said = capfd.readouterr().err
    assert "left 1 expert tensors, as " in said and "TQ2_0" in said


def test_a_router_and_a_tied_head_stay_with_the_host():
    shape = 256, 4096
    assert not is_taken("blk.0.ffn_gate_inp.weight", Type.BF16, shape)
    assert not is_taken("token_embd.weight", Type.BF16, shape)
    if ggml.call("cpu_has_amx_int8", returns=ctypes.c_int):
        pytest.skip("this host has AMX, and keeps every dense weight")
    assert is_taken("output.weight", Type.BF16, shape)


# A device whose every function answers 1, which is the type of a GPU.
BESIDE_A_GPU = """
import ctypes, ggml
one = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 1)
gpu = (type(one) * 17)(*[one] * 17)
ggml.call("backend_device_register", gpu)
print(bool(ggml.load_plugin()))
"""


@pytest.mark.parametrize("is_asked", [False, True])
def test_beside_a_gpu_it_declines_unless_asked(is_asked):
    variables = {"PYTHONPATH": str(host.TESTS), "MOE_BESIDE_GPU": "1" * is_asked}
    output, said = host.run([sys.executable, "-c", BESIDE_A_GPU], **variables)
    assert output.decode().strip() == str(is_asked)
    assert ("there is a GPU" in said and "MOE_BESIDE_GPU=1" in said) != is_asked
