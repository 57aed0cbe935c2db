"""Generated models with their experts on the CPU, beside RPC's two devices or else Vulkan's software driver."""

import dataclasses
import json

import host
import numpy as np
import pytest
from host import EXEC, PREFIX, Divisions, counts, divisions
from make_model import SHAPES

SHAPE = dataclasses.replace(SHAPES["tiny"], experts=16, top_k=4)
MODEL = {"shape": SHAPE, "weights": "Q8_0", "skew": 1}
PROMPT, LATER = 40, 6
ALL_EXPERTS = "cpu=_exps"
needs_cache = pytest.mark.skipif(not host.IS_LLAMA_1, reason="this host has no expert cache")


@pytest.fixture
def run(run_model, generated, rpc_server):
    if not rpc_server and not host.HAS_VULKAN:
        pytest.skip("this host has neither RPC nor Vulkan with Mesa's software driver")

    def logits_and_words(*options, launcher=EXEC, model=MODEL, threads=3, uploads=True, **variables):
        devices = [f"rpc={rpc_server}", *["uploads"] * uploads] if rpc_server else []
        command = [*launcher, run_model, generated(**model), PROMPT, LATER, threads, *devices, *options]
        output, said = host.run(command, has_vulkan=True, **variables)
        return np.frombuffer(output, np.float32).reshape(-1, SHAPE.vocabulary), said

    return logits_and_words


@pytest.fixture
def is_right(run_model, generated):
    def compare(logits, model=MODEL):
        """Against stock on the CPU alone, with an F32 copy. Rounding may change the experts of a few tokens."""
        output, _ = host.run([run_model, generated(as_f32=True, **model), PROMPT, LATER, 1])
        first = np.frombuffer(output, np.float32).reshape(PROMPT + LATER, -1)
        expected = np.concatenate([first, *[first[:PROMPT]] * (len(logits) // PROMPT - 1)])
        return np.quantile(list(map(host.error, logits, expected)), 0.85) < 0.02

    return compare


@pytest.mark.parametrize(
    ("options", "share", "blocks"),
    [([ALL_EXPERTS], "0.5", 2), ([ALL_EXPERTS, "pinned"], "1", 2), (["cpu=blk.0.*_exps"], "0", 1)],
    ids=["mapped", "pinned", "half of the layers"],
)
def test_prompts_are_divided_and_decoding_is_ours(run, is_right, options, share, blocks):
    logits, said = run(*options, MOE_GPU_SHARE=share)
    assert is_right(logits)
    divided = divisions(said)
    assert (divided.blocks, divided.uploaded > 0, divided.of_cpu > 0) == (blocks, share != "0", share != "1")
    assert counts(said).sums == LATER * blocks


@pytest.mark.parametrize("options", [[], ["pinned"]], ids=["mapped", "pinned"])
def test_experts_that_are_uploaded_ahead_change_no_bit(run, is_right, options):
    # Of RPC's two devices, the first then has two layers in a row.
    model = MODEL | {"shape": dataclasses.replace(SHAPE, layers=3)}
    logits, said = run(ALL_EXPERTS, "prompts=2", *options, model=model)
    assert divisions(said).ahead > 0
    assert is_right(logits, model) and np.array_equal(logits[:PROMPT], logits[-PROMPT:])


def test_scaled_experts_are_divided(run, is_right):
    model = MODEL | {"has_scales": True}
    logits, said = run(ALL_EXPERTS, model=model)
    assert is_right(logits, model) and divisions(said).blocks == SHAPE.layers


def test_a_fixed_share_repeats_to_the_bit_on_any_count_of_threads(run):
    logits, _ = run(ALL_EXPERTS, "prompts=1")
    assert np.array_equal(logits[:PROMPT], logits[-PROMPT:])
    assert np.array_equal(logits[:PROMPT], run(ALL_EXPERTS, threads=1)[0][:PROMPT])


def test_by_default_each_block_goes_the_way_that_was_measured_to_be_faster(run, is_right):
    logits, said = run(ALL_EXPERTS, "prompts=4", MOE_GPU_SHARE="")
    divided = divisions(said)
    assert is_right(logits) and divided.blocks > 0 and divided.blocks + divided.undivided == 5 * SHAPE.layers


def test_prompts_can_be_left_as_stock(run):
    logits, said = run(ALL_EXPERTS, MOE_GPU_SHARE="stock")
    assert np.array_equal(logits[:PROMPT], run(ALL_EXPERTS, launcher=[])[0][:PROMPT])
    assert divisions(said) == Divisions()


def test_a_block_without_room_on_the_gpu_runs_as_stock_and_says_so(run):
    model = MODEL | {"shape": dataclasses.replace(SHAPE, experts=2, top_k=1)}
    logits, said = run(ALL_EXPERTS, model=model)
    assert np.array_equal(logits[:PROMPT], run(ALL_EXPERTS, model=model, launcher=[])[0][:PROMPT])
    assert "is not divided: its memory on the GPU has no room" in said


def test_a_model_that_is_all_on_the_gpu_is_stock(run):
    assert np.array_equal(run()[0], run(launcher=[])[0])


def test_rpc_as_it_is_leaves_prompts_to_our_kernels(run, is_right, rpc_server):
    if not rpc_server:
        pytest.skip("this host has no RPC")
    logits, said = run(ALL_EXPERTS, uploads=False)
    assert is_right(logits) and divisions(said) == Divisions() and counts(said).blocks == (1 + LATER) * SHAPE.layers


@needs_cache
def test_the_expert_cache_spares_uploads_and_leaves_us_its_misses(run, is_right):
    logits, said = run(ALL_EXPERTS, "cache=6", "prompts=1")
    assert is_right(logits) and divisions(said).cached > 0
    # The cache was empty in the first prompt.
    assert np.array_equal(logits[:PROMPT], logits[-PROMPT:])
    assert counts(said).blocks == LATER * SHAPE.layers and counts(said).expert_products == 0


@pytest.mark.skipif(not (PREFIX / "bin/llama-bench").exists() or not host.HAS_VULKAN, reason="this host has no tools")
def test_the_hosts_own_tool_is_divided(generated):
    # The prompt is two batches, of which the first gives the last layer no tokens.
    flags = "-ncmoe 2 -p 80 -ub 40 -n 0 -r 1 -t 2 --no-warmup -o json".split()
    output, said = host.run([*EXEC, PREFIX / "bin/llama-bench", "-m", generated(**MODEL), *flags], has_vulkan=True)
    assert len(json.loads(output)) == 1 and divisions(said).blocks >= 2
