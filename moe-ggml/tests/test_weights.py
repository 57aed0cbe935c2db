"""Lone products, and which of them are left to ggml."""

import ggml
import numpy as np
import pytest
from ggml import Graph, call
from gguf import GGMLQuantizationType as Type
from host import BUDGET, Counts, counts, error

TYPES = """F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 IQ4_NL MXFP4 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_XS
    IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S""".split()
# The outputs do not fill their last panel.
EXPERTS, OUTPUTS, INPUTS = SHAPE = 3, 20, 512
DENSE = 200, INPUTS
# ggml rounds tokens to 8 bits.
OF_GGML = 2e-2

takes_dense = pytest.mark.skipif(ggml.has_amx(), reason="this host has AMX, and keeps every dense weight")


def product(graph, tensor, matrices, rows_per_token=1, tokens=7):
    """Its node and its values."""
    ids = graph.rng.integers(0, EXPERTS, (tokens, 2), np.int32)
    x = graph.normals(tokens, rows_per_token, INPUTS)
    return graph.mul_mat_id(tensor, graph.input(x), graph.input(ids)), matrices[ids] @ x[..., None]


def check(capfd, graph, node, values, budget=BUDGET):
    """Runs it, and says how."""
    assert error(graph.run(node), values) <= budget
    return counts(capfd.readouterr().err)


@pytest.mark.parametrize("name", TYPES)
def test_each_type_is_multiplied_where_it_lies(capfd, name):
    for tokens in 1, 7:
        graph = Graph()
        node, values = product(graph, *graph.weight(Type[name], *SHAPE), rows_per_token=2, tokens=tokens)
        assert check(capfd, graph, node, values) == Counts(expert_products=1)


@takes_dense
@pytest.mark.parametrize("shape", [(1,), (33,), (2, 3, 4)])
@pytest.mark.parametrize("is_strided", [False, True])
def test_a_dense_product(capfd, shape, is_strided):
    graph = Graph()
    tensor, matrix = graph.weight(Type.Q6_K, *DENSE)
    x = graph.normals(*shape, INPUTS)
    node = graph.transpose(graph.input(x.swapaxes(-1, -2))) if is_strided else graph.input(x)
    found = check(capfd, graph, graph.mul_mat(tensor, node), x @ matrix.T)
    assert found == Counts(dense_products=1, dense_calls=1)


@takes_dense
@pytest.mark.parametrize(("changes_input", "calls"), [(False, 1), (True, 2)])
def test_the_products_of_one_input_are_one_call_unless_it_changes_between_them(capfd, changes_input, calls):
    graph = Graph()
    x = graph.normals(5, INPUTS)
    node = graph.input(x)
    (of_q, q), (of_k, k) = graph.weight(Type.Q8_0, *DENSE), graph.weight(Type.BF16, 70, INPUTS)
    first = graph.expand(graph.neg(graph.mul_mat(of_q, node)))
    if changes_input:
        graph.expand(graph.scale_inplace(node, 3.0))
    got = graph.try_run(first, graph.mul_mat(of_k, node))
    assert error(got[0], -x @ q.T) <= BUDGET and error(got[1], (3 if changes_input else 1) * x @ k.T) <= BUDGET
    assert counts(capfd.readouterr().err) == Counts(dense_products=2, dense_calls=calls)


def test_a_weight_that_is_not_constant_may_change_between_graphs(capfd):
    owner = Graph()
    blocks, _ = ggml.quantize(owner.normals(*SHAPE), Type.Q4_0)
    tensor = owner.constant(Type.Q4_0, SHAPE, blocks, usage=ggml.ANY)
    for size in 1e-3, 1e3:
        blocks, matrices = ggml.quantize(owner.normals(*SHAPE) * np.float32(size), Type.Q4_0)
        ggml.write(tensor, blocks)
        graph = Graph()
        assert check(capfd, graph, *product(graph, tensor, matrices, tokens=60)) == Counts(expert_products=1)


def test_new_weights_at_the_address_of_freed_ones_are_new_to_us(capfd):
    memory = np.zeros(1 << 20, np.uint8)
    for size in 1e-3, 1e3:
        graph = Graph()
        matrices = graph.normals(*SHAPE) * np.float32(size)
        tensor = graph.constant_in(memory, Type.F32, matrices)
        assert check(capfd, graph, *product(graph, tensor, matrices, tokens=60)) == Counts(expert_products=1)
        graph.close()


def test_an_infinite_weight_reaches_only_its_own_output():
    graph = Graph()
    matrices = graph.normals(*SHAPE)
    matrices[0, 0, 0] = np.inf
    tensor = graph.constant(Type.F32, SHAPE, matrices)
    x = graph.normals(1, 1, INPUTS)
    got = graph.run(graph.mul_mat_id(tensor, graph.input(x), graph.input(np.zeros((1, 1), np.int32))))
    assert np.isinf(got[0]) and error(got[1:], matrices[0, 1:] @ x[0, 0]) <= BUDGET


def test_a_type_that_we_lack_is_left_and_named(capfd):
    graph = Graph()
    node, values = product(graph, *graph.weight(Type.TQ2_0, *SHAPE))
    assert error(graph.run(node), values) <= OF_GGML
    said = capfd.readouterr().err
    assert counts(said) == Counts() and "left 1 expert tensors, as " in said and "TQ2_0" in said


@pytest.mark.parametrize("news", ["parameter", "flag", "source"])
def test_a_product_with_anything_new_is_left(capfd, news):
    graph = Graph()
    node, values = product(graph, *graph.weight(Type.Q8_0, *SHAPE))
    fields = ggml.fields(node)
    if news == "parameter":
        fields.parameters[7] = 1
    elif news == "flag":
        fields.flags |= 1 << 20
    else:
        fields.sources[3] = fields.sources[1]
    assert check(capfd, graph, node, values, OF_GGML) == Counts()


@pytest.mark.parametrize(
    ("name", "kind", "outputs"),
    [("blk.0.ffn_gate_inp.weight", Type.BF16, 200), ("f32.weight", Type.F32, 200), ("small.weight", Type.Q8_0, 16)],
)
def test_routers_and_small_dense_weights_are_left(capfd, name, kind, outputs):
    graph = Graph()
    tensor, matrix = graph.weight(kind, outputs, INPUTS)
    call("set_name", tensor, name.encode())
    x = graph.normals(3, INPUTS)
    assert check(capfd, graph, graph.mul_mat(tensor, graph.input(x)), x @ matrix.T, OF_GGML) == Counts()
