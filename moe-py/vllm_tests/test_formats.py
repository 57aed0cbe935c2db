"""Each format and kind of layer in one process, against its dequantized twin."""

import copy
import json

import pytest
import torch
from hosts import engine, run, run_apart, scored
from models import distance, make
from quantizers import FORMATS
from safetensors.torch import load_file
from vllm.model_executor.layers.quantization import modelopt


def weights_left(model):
    """Bytes of the ordinary parameters of a model's layers and head."""
    tensors = [*model.model.layers.parameters(), *model.lm_head.parameters()]
    return sum(it.nbytes for it in tensors if not hasattr(it, "packed"))


@pytest.mark.parametrize("kind", [None, *FORMATS])
def test_each_format_with_attention_and_a_shared_expert(kind, tmp_path, log):
    expected = make(tmp_path, kind=kind)
    with engine(tmp_path) as llm:
        found = scored(llm)
        # The norms, biases and routers.
        assert llm.apply_model(weights_left)[0] < 20_000
    assert distance(found, expected) < 0.02
    # Each layer has two routers: of its experts, and of its shared one.
    assert "took 2 of 2 MoE layers" in log() and "9 of 13 dense layers" in log()


@pytest.mark.parametrize(("family", "kind"), [("gpt_oss", "mxfp4"), ("gpt_oss", None), ("llama4_text", None)])
def test_families_with_classes_and_loaders_of_their_own(family, kind, tmp_path, log):
    expected = make(tmp_path, family, kind)
    assert distance(run(tmp_path), expected) < 0.02
    assert "took 2 of 2 MoE layers" in log()


def test_a_model_that_transformers_implements(tmp_path):
    expected = make(tmp_path, kind="ct-int4")
    # vLLM changes transformers' class for good.
    found, log = run_apart(tmp_path, {"model_impl": "transformers"})
    assert distance(found, expected) < 0.02 and "took 2 of 2 MoE layers (int4)" in log


def test_a_quantized_head(tmp_path):
    floats = {"ignore": ["re:.*gate$"], "config_groups": copy.deepcopy(FORMATS["ct-int4"][1]["config_groups"])}
    floats["config_groups"]["a"]["targets"].append("re:.*lm_head")
    expected = make(tmp_path, kind="ct-int4", quantized=r"(_proj|lm_head)\.weight$", stated=floats)
    with engine(tmp_path) as llm:
        assert distance(scored(llm), expected) < 0.02
        assert llm.apply_model(lambda it: it.lm_head.weight.packed.nbytes / it.lm_head.weight.numel())[0] < 0.65


def test_a_tied_head_that_the_config_calls_quantized(tmp_path):
    expected = make(
        tmp_path, kind="modelopt-fp8", stated={"ignore": ["*.gate", "*expert_gate"]}, tie_word_embeddings=True
    )
    assert distance(run(tmp_path), expected) < 0.02


def test_rules_for_single_modules(tmp_path, log):
    rules = {"dynamic": {r"-:.*layers\.0\..*": {}, r"+:.*layers\.1\..*": {"bits": 8, "group_size": 128}}, "bits": 4}
    expected = make(tmp_path, kind="gptq8", quantized=r"layers\.1\..*_proj\.weight$", stated=rules | {"group_size": 32})
    assert distance(run(tmp_path), expected) < 0.02
    assert "took 2 of 2 MoE layers (bfloat16, gptq8)" in log()


@pytest.mark.parametrize("listed", [["model.layers.1.mlp.experts.0.up_proj"], [["layers.1.mlp.experts"]]], ids=str)
def test_experts_that_gptq_does_not_list_are_floats(listed, tmp_path, log):
    stated = {"modules_in_block_to_quantize": listed}
    expected = make(tmp_path, kind="gptq4", quantized=r"layers\.1\.mlp\.experts\..*weight$", stated=stated)
    assert distance(run(tmp_path), expected) < 0.02
    assert "took 2 of 2 MoE layers (bfloat16, gptq4)" in log()


def test_nvfp4_experts_in_a_model_of_mxfp8(tmp_path, log):
    if not hasattr(modelopt.ModelOptMxFp8Config, "routed_expert_weight_key"):
        pytest.skip("this vLLM does not read moe_quant_algo")
    expected = make(tmp_path, kind="ct-nvfp4", quantized=r"experts\.\d+\.\w+\.weight$")
    floats = ["*self_attn*", "*shared_expert*", "*.gate", "lm_head"]
    stated = {"quant_algo": "MXFP8", "moe_quant_algo": "NVFP4", "kv_cache_quant_algo": None, "exclude_modules": floats}
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "modelopt", "quantization": stated}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert distance(run(tmp_path), expected) < 0.02
    assert "took 2 of 2 MoE layers (nvfp4)" in log()


def test_modelopts_mixed_precision(tmp_path, log):
    layers = {f"model.layers.{at}.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16} for at in (0, 1)}
    stated = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    expected = make(tmp_path, kind="modelopt-nvfp4", quantized=r"experts\.\d+\.\w+\.weight$", stated=stated)
    assert distance(run(tmp_path), expected) < 0.02
    assert "took 2 of 2 MoE layers (nvfp4)" in log()


def test_a_tied_head_is_held_once_and_reads_as_it_was_stored(tmp_path):
    expected = make(tmp_path, "granitemoe")
    stored = load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"]
    with engine(tmp_path) as llm:
        assert distance(scored(llm), expected) < 0.02
        head, embeddings = llm.apply_model(lambda it: (it.lm_head.weight, it.model.embed_tokens.weight))[0]
        assert head is embeddings and head.packed.nbytes < 1.05 * stored.nbytes and torch.equal(head, stored)


@pytest.mark.parametrize("kind", [None, "fp8-block", "awq"])
def test_latent_attention_matches_stocks_on_the_twin(kind, tmp_path, log):
    """vLLM's own MLA for CPUs is too far from transformers' for that to be the reference."""
    make(tmp_path, "deepseek_v3", kind)
    expected, _ = run_apart(tmp_path / "twin", MOE_VLLM="0")
    assert distance(run(tmp_path), expected) < 0.02
    assert "took 1 of 1 MoE layers" in log()
