"""Every type of model with experts in transformers, against its own eager code."""

import re
from pathlib import Path

import moe_cpu.transformers
import pytest
import torch
import transformers
from moe_cpu import Layer
from reference import error
from tiny import TOKENS, logits, tiny, usual_error
from transformers.models.auto.configuration_auto import model_type_to_module_name

# Those whose whole layers we run.
FAMILIES = """afmoe bailing_hybrid deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 dots1 ernie4_5_moe exaone_moe
    flex_olmo gemma4 gemma4_text glm4_moe glm4_moe_lite glm4v_moe glm5_next glm_moe_dsa gpt_oss granitemoe
    granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe hy_v3 hy_v4 hy_v4_vl jamba kimi_linear lfm2_moe
    llama4 llama4_text mellum mimo_v2_flash minicpm5_moe minimax minimax_m2 minimax_m3_vl minimax_m3_vl_text mistral4
    mistral_large4 mixtral nemotron_h olmoe phimoe qwen2_moe qwen3_5_moe qwen3_5_moe_text qwen3_moe qwen3_next
    qwen3_vl_moe qwen4_exp qwen4_moe qwen4_moe_text solar_open step3p7""".split()
# Those that only transformers routes for.
OTHERS = """aria aria_text axk1 axk2 beam cohere2_moe dbrx deepseek_ocr2 diffusion_gemma dots3_note ergo
    ernie4_5_vl_moe flint inkling2 inkling2_loop inkling_mm_model inkling_text jetmoe kolibri1 kolibri1_1 laguna
    lara_mini longcat_flash muse_spark nllb-moe openai_privacy_filter qwen3_omni_moe_thinker switch_transformers
    unlimited_ocr zaya""".split()
REFUSED = ["doge", "vitpose_backbone"]
VARIANTS = [
    ("nemotron_h", {"moe_latent_size": 32}),
    ("nemotron_h", {"moe_latent_size": 96, "mlp_bias": True}),
    ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
    ("hunyuan_v1_moe", {"moe_topk": [1, 3]}),
    ("ernie4_5_moe", {"moe_norm_min": 0.5}),
    # Down is square, so gate and up must tell how it lies.
    ("qwen3_vl_moe_text", {"moe_intermediate_size": 64}),
]


def test_no_type_is_left_out():
    sources = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    found = {it.parent.name for it in sources if re.search(r"^class \w*(Experts|MoE|Moe)\(nn\.", it.read_text(), re.M)}
    assert found == {model_type_to_module_name(it) for it in FAMILIES + OTHERS + REFUSED}


def blocks(model):
    """Each layer with experts, by its number, with the module that holds them."""
    for name, _ in model.named_modules():
        if found := re.fullmatch(r"(.*layers\.(\d+))(\.\w+)?\.experts", name):
            yield int(found[2]), model.get_submodule(found[1]), model.get_submodule(name.rpartition(".")[0])


def block_output(layer, block, x):
    if block is layer:  # Gemma-4 has no module for its block.
        flat = x.flatten(0, 1)
        _, weights, ids = layer.router(flat)
        return layer.experts(layer.pre_feedforward_layernorm_2(flat), ids, weights).view_as(x)
    output = block(x, input_ids=TOKENS) if layer.__module__.endswith("deepseek_v4") else block(x)
    output = (output[0] if isinstance(output, tuple) else output).view_as(x)
    return output + layer.shared_mlp(x) if getattr(layer, "shared_mlp", None) else output


@pytest.mark.parametrize(("family", "changes"), [(it, {}) for it in FAMILIES] + VARIANTS, ids=str)
def test_whole_layers_match_the_block_in_float64(family, changes, tmp_path):
    model, x = tiny(family, **changes), torch.randn(2, 12, 64)
    model.save_pretrained(tmp_path)
    found = list(blocks(model.double()))
    assert found
    for index, layer, block in found:
        expected = block_output(layer, block, x.double())
        # These kernels round nothing, so that a small fault in a rule shows too.
        assert error(Layer.from_pretrained(tmp_path, index, isa="portable")(x, TOKENS), expected) < 1e-5
        assert error(Layer.from_pretrained(tmp_path, index)(x, TOKENS), expected) < 5e-3


@pytest.mark.parametrize(("kind", "changes"), [(it, {}) for it in FAMILIES + OTHERS] + VARIANTS[:2], ids=str)
def test_load_matches_eager(kind, changes, tmp_path):
    model = tiny(kind, **changes)
    model.save_pretrained(tmp_path)
    loaded = moe_cpu.transformers.load(tmp_path, dtype=torch.float32, isa="portable", dense="moe_cpu")
    assert error(logits(loaded), logits(model)) < 1e-4
    assert any(hasattr(module, "nbytes") for module in loaded.modules())
    # JetMoE's attention has experts too, which are no MLPs.
    of_experts = {name: it for name, it in loaded.named_parameters() if re.search(r"(?<!attention)\.experts\.", name)}
    assert all(hasattr(it, "packed") or "norm" in name for name, it in of_experts.items())
    stock = type(loaded).from_pretrained(tmp_path, dtype=torch.float32)
    torch.testing.assert_close({name: it.clone() for name, it in loaded.state_dict().items()}, dict(stock.state_dict()))
    assert loaded.num_parameters() == stock.num_parameters()


@pytest.mark.filterwarnings("error:.*held as floats")
@pytest.mark.parametrize("kind", FAMILIES + OTHERS)
def test_a_model_that_was_quantized_at_load_is_saved_as_it_runs(kind, tmp_path):
    tiny(kind).save_pretrained(tmp_path)
    loaded = moe_cpu.transformers.load(tmp_path, dtype=torch.float32, isa="portable", quantize="int4")
    loaded.save_pretrained(tmp_path / "saved")
    again = moe_cpu.transformers.load(tmp_path / "saved", dtype=torch.float32, isa="portable")
    assert error(logits(again), logits(loaded)) < 1e-5
    if kind not in ("dbrx", "jetmoe", "nllb-moe", "switch_transformers"):
        assert again.get_memory_footprint() < 1.05 * loaded.get_memory_footprint()


@pytest.mark.parametrize("kind", ["mixtral", "deepseek_v4", "gpt_oss", "nemotron_h", "gemma4_text", "muse_spark"])
def test_the_experts_implementation_matches_eager(kind):
    model = tiny(kind)
    expected = logits(model)
    model.set_experts_implementation("moe_cpu")
    assert 0 < usual_error(logits(model), expected) < 5e-3


def test_experts_that_are_no_mlps_are_refused(tmp_path):
    tiny("doge").save_pretrained(tmp_path)
    with pytest.raises(NotImplementedError, match="DogeForCausalLM has no experts module"):
        moe_cpu.transformers.load(tmp_path)
