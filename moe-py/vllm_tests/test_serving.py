"""`vllm serve`: compiled, on two ranks, and with the plug-in off."""

import re

import pytest
from hosts import served
from models import distance, make


def found_a_graph(log):
    """On a CPU, vLLM 0.32 fails to load any graph that it finds, its own too, and compiles again."""
    return "Directly load AOT" in log or "due to a load failure" in log


def test_compiled_graphs_are_cached_apart_from_stocks(tmp_path):
    expected = make(tmp_path, "granitemoe")
    found, log = served(tmp_path, MOE_VLLM="")
    assert distance(found, expected) < 0.02 and "moe_cpu took" not in log
    # vLLM allows no break in its graph, so this also shows that there is none.
    compiled, log = served(tmp_path)
    assert distance(compiled, expected) < 0.02 and "took 2 of 2 MoE layers" in log and not found_a_graph(log)
    again, log = served(tmp_path)
    assert distance(again, expected) < 0.02 and found_a_graph(log)


@pytest.mark.parametrize(
    ("family", "kind", "flags"),
    [
        ("qwen2_moe", "awq", ["--enforce-eager"]),
        ("qwen2_moe", "fp8-block", ["--enforce-eager"]),
        ("qwen2_moe", "modelopt-nvfp4", []),
        ("qwen2_moe", "gptq4-channel", ["--enforce-eager"]),
        ("gpt_oss", "mxfp4", ["--enforce-eager"]),
        ("granitemoe", None, ["--enforce-eager"]),
        ("qwen2_moe", "ct-int4-zeros", ["--enable-expert-parallel"]),
        ("gpt_oss", "mxfp4", ["--enable-expert-parallel", "--enforce-eager"]),
    ],
    ids=str,
)
def test_two_ranks(family, kind, flags, tmp_path):
    expected = make(tmp_path, family, kind)
    found, log = served(tmp_path, "--tensor-parallel-size=2", *flags, OMP_NUM_THREADS="1")
    assert distance(found, expected) < 0.02
    sizes = [float(it) * 2**20 for it in re.findall(r"took 2 of 2 MoE layers.*: ([\d.]+) MiB", log)]
    assert len(sizes) == 2 and max(sizes) < 0.62 * (tmp_path / "model.safetensors").stat().st_size
