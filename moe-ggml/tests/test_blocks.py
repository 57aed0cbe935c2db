"""The graphs of llama.cpp's `build_moe_ffn` on the CPU, against NumPy in float64."""

import re

import ggml
import numpy as np
import pytest
from blocks import EXPERTS, GATED, HIDDEN, UNGATED, UNKNOWN, Block
from host import BUDGET, IS_LLAMA_1, Counts, counts, error

FUSED = Counts(blocks=1, sums=1)


@pytest.mark.parametrize("has", ["", "biases", "fused", "fused biases", "fused up_first biases"])
@pytest.mark.parametrize("activation", GATED)
def test_a_gated_block_is_one_call(capfd, activation, has):
    if activation == "clamp" and not ggml.has("swiglu_clamp"):
        pytest.skip("this host has no SWIGLU_CLAMP")
    assert Block(activation, has).check(capfd) == FUSED


def test_a_bias_that_is_written_after_a_call_is_seen(capfd):
    block = Block("oai", "biases")
    (node, expected), (table, biases) = block.output, block.last_biases
    got = block.graph.run(node, change=lambda: ggml.write(table, biases + 8))
    # Each token gets 8 times the sum of its routing weights more, in every channel.
    shift = np.broadcast_to(8 * block.weights.sum(axis=1), expected.shape)
    assert error(got, expected + shift) <= BUDGET < error(expected, expected + shift)
    assert counts(capfd.readouterr().err) == Counts(blocks=2, sums=2)


@pytest.mark.parametrize("has", ["", "biases"])
@pytest.mark.parametrize("activation", UNGATED)
def test_an_ungated_block_is_one_call(capfd, activation, has):
    assert Block(activation, has).check(capfd) == FUSED


@pytest.mark.parametrize("tokens", [1, 30])
@pytest.mark.parametrize(
    "has", ["scales", "fused scales", "scales biases", "norm", "norm biases", "rescaling", "rotation", "rotation signs"]
)
def test_scales_norms_and_rotations_are_part_of_the_call(capfd, has, tokens):
    assert Block("geglu", has, tokens).check(capfd) == FUSED


@pytest.mark.parametrize(("activation", "expected"), [("swiglu", FUSED), ("situ_with_sigmoid_of_up", (0, 0, 3, 0, 0))])
def test_an_id_of_minus_one_adds_nothing(capfd, activation, expected):
    assert Block(activation, "absent_experts").check(capfd) == expected


@pytest.mark.parametrize("has", ["", "inner_biases", "scales", "fused scales inner_biases"])
def test_the_cpus_share_of_a_caches_misses_is_one_call(capfd, has):
    assert Block("oai", f"cache {has}").check(capfd) == FUSED


def test_a_bias_after_a_skipped_down_is_left_to_the_host(capfd):
    assert Block("oai", "cache biases").check(capfd) == Counts(blocks=1)


def test_biases_of_other_experts_than_the_products_are_left_to_the_host(capfd):
    block = Block("oai", "cache inner_biases other_experts", top_k=1)
    if not IS_LLAMA_1:
        pytest.skip("this host's own products take no id of -1")
    # ggml rounds the tokens to 8 bits.
    assert block.check(capfd, budget=2e-2) == Counts()


@pytest.mark.parametrize(("tokens", "top_k", "threads"), [(1, 1, 1), (1, 6, 2), (4, 1, 2), (9, 2, 3), (150, 3, 2)])
def test_any_number_of_tokens_choices_and_threads(capfd, tokens, top_k, threads):
    block = Block(tokens=tokens, top_k=top_k)
    assert block.check(capfd, threads=threads) == FUSED


def test_no_tokens_are_no_work(capfd):
    block = Block(tokens=0)
    # ggml cannot allocate a graph that has nothing else.
    other, _ = block.computed(np.ones(8, np.float32))
    assert block.graph.try_run(block.output[0], other)[0].size == 0
    assert counts(capfd.readouterr().err) == Counts()


@pytest.mark.parametrize("has", ["weight_on_input", "one_choice_twice"])
def test_an_unusual_sum_leaves_the_rest_fused(capfd, has):
    assert Block(has=has).check(capfd) == Counts(blocks=1)


def test_further_factors_join_the_routing_weights(capfd):
    assert Block(has="down_factors").check(capfd) == FUSED


@pytest.mark.parametrize(("activation", "has"), [*((it, "") for it in UNKNOWN), ("swiglu", "up_factors")])
def test_any_other_block_runs_node_by_node(capfd, activation, has):
    assert Block(activation, has).check(capfd) == Counts(expert_products=3)


@pytest.mark.parametrize("name", ["gate", "up"])
def test_a_product_that_we_cannot_run_leaves_us_the_others(capfd, name):
    # ggml rounds that product's tokens to 8 bits.
    assert Block("oai", f"biases {name}_on_host").check(capfd, budget=2e-2) == Counts(expert_products=2)


def test_an_activation_with_a_new_parameter_is_left_to_the_host(capfd):
    block = Block()
    ggml.fields(block.activated[0]).parameters[9] = 1
    assert block.check(capfd) == Counts(expert_products=3)


@pytest.mark.parametrize(("inner", "blocks"), [("up", 0), ("activated", 0), ("down", 1)])
@pytest.mark.parametrize("has_reader", [False, True])
def test_an_inner_result_that_is_wanted_is_computed(capfd, inner, blocks, has_reader):
    block = Block()
    node, values = getattr(block, inner)
    wanted = (block.graph.neg(node), -values) if has_reader else (node, values)
    assert block.check(capfd, wanted).blocks == blocks


def test_a_nan_stays_in_its_token():
    block = Block()
    block.hidden[2, 0, 7] = np.nan
    got = block.graph.run(block.output[0]).reshape(-1, HIDDEN)
    others = [0, 1, 3, 4]
    assert np.isnan(got[2]).all() and error(got[others], block.output[1][others]) <= BUDGET


@pytest.mark.parametrize("activation", ["swiglu", "geglu_quick"])
@pytest.mark.parametrize("wrong", [-2, EXPERTS])
def test_an_expert_that_does_not_exist_fails_the_graph(capfd, activation, wrong):
    block = Block(activation)
    block.ids[1][3, 1] = wrong
    assert block.graph.try_run(block.output[0]) is None
    assert re.search(f"expert ids: expected .*5.*, found {wrong}", capfd.readouterr().err)
