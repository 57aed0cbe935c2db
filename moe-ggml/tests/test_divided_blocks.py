"""Blocks whose experts are divided between a device and the CPU, half each, against NumPy in float64."""

import re
import resource
from pathlib import Path

import ggml
import pytest
from blocks import GATED, UNGATED, Block
from gpus import Gpu
from host import Divisions, divisions, error

EXPERTS, TOKENS = 16, 48
HALVED = Divisions(blocks=1, uploaded=EXPERTS // 2, of_cpu=EXPERTS // 2)
# A device may round tokens to 8 bits. One wrong pair would put its token off by about a half.
BUDGET = 5e-2


@pytest.fixture
def gpu(rpc_server):
    return Gpu(rpc_server)


def block_of(activation="swiglu", has="", **sizes):
    return Block(activation, f"embedding {has}", **{"tokens": TOKENS, "experts": EXPERTS} | sizes)


def check(block, gpu, capfd, *also, **options):
    nodes, expected = zip(block.output, *also, strict=True)
    for got, values in zip(block.graph.try_run(*nodes, gpu=gpu, **options), expected, strict=True):
        assert max(map(error, got.reshape(values.shape), values)) <= BUDGET
    said = capfd.readouterr().err
    assert "warning" not in said.replace("warning: layer", "")
    return divisions(said)


@pytest.mark.parametrize("activation", GATED | UNGATED)
def test_any_activation_is_divided(gpu, capfd, activation):
    if activation == "clamp" and not ggml.has("swiglu_clamp"):
        pytest.skip("this host has no SWIGLU_CLAMP")
    assert check(block_of(activation), gpu, capfd) == HALVED


@pytest.mark.parametrize("has", ["biases", "fused", "fused up_first biases", "scales", "scales biases", "down_factors"])
def test_biases_scales_and_other_sums_are_divided(gpu, capfd, has):
    assert check(block_of("oai", has), gpu, capfd) == HALVED


@pytest.mark.parametrize("has", ["weight_on_input", "one_choice_twice"])
def test_a_block_is_divided_without_a_sum_that_we_do_not_know(gpu, capfd, has):
    assert check(block_of(has=has, top_k=2, experts=48), gpu, capfd).blocks == 1


@pytest.mark.parametrize("has", ["norm", "rescaling", "rotation signs", "up_factors"])
def test_other_blocks_are_right_whether_or_not_they_are_divided(gpu, capfd, has):
    check(block_of("geglu", has), gpu, capfd)


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "threads"), [(90, 1, 16, 2), (32, 4, 16, 1), (200, 2, 64, 3), (300, 8, 32, 4)]
)
def test_any_number_of_tokens_experts_and_threads(gpu, capfd, tokens, top_k, experts, threads):
    block = block_of(tokens=tokens, top_k=top_k, experts=experts)
    assert check(block, gpu, capfd, threads=threads) == Divisions(1, uploaded=experts // 2, of_cpu=experts // 2)


def test_what_is_read_after_the_block_is_kept(gpu, capfd):
    """The GPU's share runs in the scheduler's memory, where the input and a shared expert's results lie too."""
    block = block_of("oai", "biases")
    graph, (node, values) = block.graph, block.input
    assert (
        check(block, gpu, capfd, (graph.neg(node), -values), (graph.neg(block.output[0]), -block.output[1])) == HALVED
    )


def test_an_inner_result_that_is_wanted_leaves_the_block_as_stock(gpu, capfd):
    block = block_of()
    assert check(block, gpu, capfd, block.activated) == Divisions()


def test_experts_that_are_read_again_are_left_as_stock(gpu, capfd):
    block = block_of()
    graph, tensor = block.graph, block.stacks["up"]
    again = graph.mul_mat_id(tensor, graph.neg(block.input[0]), block.ids[0])
    assert check(block, gpu, capfd, (again, -block.up[1])) == Divisions()


def test_a_failure_of_any_graph_on_the_gpu_fails_the_whole_with_a_message(gpu, capfd):
    check(block_of(), gpu, capfd)
    graphs = gpu.inner_graphs
    assert graphs > 4
    for failing in range(1, graphs + 1):
        block, gpu.inner_graphs, gpu.fails = block_of(), 0, failing.__eq__
        assert block.graph.try_run(block.output[0], gpu=gpu, threads=3) is None
        assert re.search("moe-ggml: error: .*failed to run a graph", capfd.readouterr().err)


def test_a_failure_on_the_cpu_fails_the_graph_with_a_message(gpu, capfd, rpc_server):
    if not rpc_server:
        pytest.skip("Vulkan's software driver would run out of memory too")
    block, limits = block_of(tokens=300, top_k=8), resource.getrlimit(resource.RLIMIT_AS)

    def leave_no_room_for_scratch(_):
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (3 << 20), limits[1]))

    # A lone thread runs the CPU's share after the GPU's.
    gpu.fails = leave_no_room_for_scratch
    try:
        assert block.graph.try_run(block.output[0], gpu=gpu, threads=1) is None
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert re.search("moe-ggml: error: .*(memory|allocate)", capfd.readouterr().err)
