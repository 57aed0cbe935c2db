"""What the plug-in refuses, what it leaves to vLLM, and its settings."""

import json

import pytest
import torch
from hosts import engine, python, run, run_apart, scored
from models import distance, log_probabilities, make, save
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"enable_lora": True}, "LoRA on experts"),
        ({"enable_lora": True, "lora_target_modules": ["o_proj", "experts"]}, "LoRA on experts"),
        ({"weight_transfer_config": {"backend": "ipc"}}, "reloading weights"),
        # vLLM itself has none on a CPU.
        ({"enable_eplb": True, "enable_expert_parallel": True, "tensor_parallel_size": 2}, "load balancing"),
    ],
    ids=str,
)
def test_what_needs_plain_weights_is_refused_at_start_up(options, reason, tmp_path):
    make(tmp_path)
    with pytest.raises(ValueError, match=reason):
        run(tmp_path, **options)


def test_a_refused_reload_leaves_the_model_running(tmp_path):
    expected = make(tmp_path)
    with engine(tmp_path) as llm:
        with pytest.raises(ValueError, match="cannot work with reload_weights"):
            llm.collective_rpc("reload_weights")
        assert distance(scored(llm), expected) < 0.02


def test_lora_on_attention(tmp_path):
    from vllm.lora.request import LoRARequest

    plain = make(tmp_path)
    model, tensors = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), {}
    for name in (f"model.layers.{at}.self_attn.o_proj" for at in (0, 1)):
        first, second = (torch.randn(shape).bfloat16() / 8 for shape in ((8, 256), (256, 8)))
        tensors |= {f"base_model.model.{name}.lora_A.weight": first, f"base_model.model.{name}.lora_B.weight": second}
        model.get_submodule(name).weight.data += second.float() @ first.float()
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    save(tensors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}))
    with engine(tmp_path, enable_lora=True, lora_target_modules=["o_proj"]) as llm:
        found = scored(llm, lora_request=LoRARequest("adapter", 1, str(adapter)))
    assert distance(found, log_probabilities(model)) < 0.02 < distance(found, plain) / 5


EXPERT, ATTENTION = "model.layers.1.mlp.experts.3.up_proj", "model.layers.1.self_attn.k_proj"


@pytest.mark.parametrize(
    ("kind", "name", "dtype", "message"),
    [
        (
            "fp8-block",
            f"{ATTENTION}.weight",
            torch.bfloat16,
            "qkv_proj: weight: expected torch.float8_e4m3fn.*bfloat16",
        ),
        ("fp8-block", f"{EXPERT}.weight_scale_inv", torch.uint8, "w13: weight_scale_inv: expected floats.*uint8"),
        ("fp8-block", f"{EXPERT}.weight_scale_inv", None, "layers.1.mlp.experts.w13.*NaN"),
        ("fp8-tensor", f"{ATTENTION}.weight_scale", None, "layers.1.self_attn.qkv_proj.*NaN"),
        ("awq", f"{EXPERT}.qweight", None, "w13: expected qweight 12 times in the checkpoint, found 11"),
        ("awq", f"{ATTENTION}.qzeros", None, "qkv_proj: expected qzeros 3 times in the checkpoint, found 2"),
        (None, f"{EXPERT}.weight", None, "layers.1.mlp.experts.w13.*NaN"),
    ],
    ids=str,
)
def test_a_missing_or_mistyped_tensor_is_named(kind, name, dtype, message, tmp_path):
    make(tmp_path, kind=kind)
    tensors = load_file(tmp_path / "model.safetensors")
    wrong = tensors.pop(name)
    save(tensors | ({name: wrong.to(dtype)} if dtype else {}), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        run(tmp_path)


def test_a_cut_through_a_block_is_refused(tmp_path):
    make(tmp_path, kind="fp8-block", num_key_value_heads=1)
    with pytest.raises(ValueError, match="qkv_proj: a cut after 64 outputs would split weight_scale_inv"):
        run(tmp_path)


def test_a_layer_that_stays_stock_is_named(tmp_path, log, monkeypatch):
    from moe_cpu.vllm import _experts

    def lacking(moe):
        raise _experts.Unsupported("its activation is new")

    expected = make(tmp_path)
    monkeypatch.setattr(_experts, "_activation", lacking)
    assert distance(run(tmp_path), expected) < 0.02
    assert "leaves the MoE layer model.layers.1.mlp.experts to vLLM: its activation is new" in log()
    assert "took 0 of 2 MoE layers" in log() and "stay stock: model.layers.0.mlp.experts" in log()


def test_settings(tmp_path):
    floats = {"ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_expert.*", "re:.*gate$"]}
    expected = make(tmp_path, kind="ct-int4", quantized=r"experts\.\d+\.\w+\.weight$", stated=floats)
    found, log = run_apart(tmp_path, MOE_DENSE="0", MOE_PRECISION="fast", MOE_ISA="portable")
    assert "MoE layers (int4): " in log and "on portable, fast" in log
    assert distance(found, expected) < 0.02


@pytest.mark.parametrize("version", ["0.32.0", "0.99.0"])
def test_another_vllm_is_refused_only_if_a_hook_has_changed(version):
    script = f"""
import vllm, vllm.plugins
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from moe_cpu.vllm import register
vllm.__version__ = {version!r}
register()
RoutedExperts._get_quant_method = lambda self, prefix: None
vllm.plugins.load_general_plugins()
"""
    done = python(script)
    assert ("was tested on vLLM 0.32.0, not 0.99.0" in done.stdout + done.stderr) == (version == "0.99.0")
    assert "_get_quant_method: expected (self prefix quant_config moe_config), found (self prefix)" in done.stderr
