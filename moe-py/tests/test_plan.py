"""`moe plan` on a config alone, against the models that transformers builds from it."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

ROWS = Path(__file__).parents[2] / "moe-checkpoint/src/family/rows.rs"
TYPES = [it for row in re.findall(r"types: &\[(.*?)\]", ROWS.read_text(), re.S) for it in re.findall(r'"(\w+)"', row)]
# Between them they have every kind of layer that the estimate knows. Most defaults are those of a released model.
ESTIMATED = {
    "deepseek_v3": {},
    "deepseek_v4": {},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 704}
    | {"hidden_size_per_layer_input": 0},
    "glm_moe_dsa": {},
    "gpt_oss": {},
    "granitemoehybrid": {},
    "jamba": {},
    "kimi_linear": {},
    "lfm2_moe": {"layer_types": ["conv", "conv", "conv", "full_attention"] * 8},
    "llama4_text": {"interleave_moe_layer_step": 2},
    "minimax": {},
    "nemotron_h": {},
    "qwen3_next": {},
    "qwen4_moe_text": {"ple_layer_ids": [2], "eos_token_id": 1},
}


def plan(moe, folder):
    return json.loads(subprocess.check_output([moe, "plan", folder, "--seconds", "0", "--json"]))


def counted(config):
    """The weights of the routed experts, and all others."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    sizes = {name: it.numel() for name, it in model.named_parameters()}
    routed = sum(size for name, size in sizes.items() if ".experts." in name)
    return routed, sum(sizes.values()) - routed


@pytest.mark.parametrize("kind", ESTIMATED)
def test_sizes_are_near_those_of_the_model(moe, kind, tmp_path):
    config = transformers.AutoConfig.for_model(kind, **ESTIMATED[kind])
    config.save_pretrained(tmp_path)
    found, (routed, rest) = plan(moe, tmp_path), counted(config)
    assert found["experts_bytes"] == pytest.approx(2 * routed, rel=0.01)
    assert found["rest_bytes"] == pytest.approx(2 * rest, rel=0.1)


def test_the_rest_of_a_plain_model_is_exact(moe, tmp_path):
    config = transformers.GraniteMoeConfig(num_hidden_layers=3, num_key_value_heads=8, tie_word_embeddings=True)
    config.save_pretrained(tmp_path)
    assert plan(moe, tmp_path)["rest_bytes"] == 2 * counted(config)[1]
