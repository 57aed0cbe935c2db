"""Tiny random models of every family against transformers' own eager code."""

import json
import subprocess
import sys

import moe_cpu.transformers
import pytest
import torch
from moe_cpu import Layer
from reference import error, stored
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

COMMON = {
    **{"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_experts_per_tok": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
LOCAL = {"num_local_experts": 8, "head_dim": 32}
QWEN = {"num_experts": 8, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
HYBRID = {**QWEN, "layer_types": ["full_attention"] * 2, "head_dim": 32}
ROUTED = {"n_routed_experts": 8, "moe_intermediate_size": 32}
DEEPSEEK = {**ROUTED, "first_k_dense_replace": 1, "n_group": 4, "topk_group": 2}
LATENT = {**DEEPSEEK, "q_lora_rank": 32, "kv_lora_rank": 32}
FAMILIES = {
    "mixtral": LOCAL,
    "qwen2_moe": QWEN,
    "qwen3_moe": {**QWEN, "norm_topk_prob": True, "hidden_act": "gelu"},
    "qwen3_next": HYBRID,
    "qwen3_5_moe_text": HYBRID,
    "olmoe": {"num_experts": 8, "hidden_act": "gelu_pytorch_tanh"},
    "deepseek_v2": {**LATENT, "topk_method": "group_limited_greedy", "routed_scaling_factor": 3.0},
    "deepseek_v3": LATENT,
    "deepseek_v32": LATENT,
    "deepseek_v4": {
        **ROUTED,
        "mlp_layer_types": ["hash_moe", "moe"],
        "swiglu_limit": 1.0,
        "o_groups": 2,
        "q_lora_rank": 32,
        "o_lora_rank": 32,
    },
    "glm4_moe": DEEPSEEK,
    "glm4_moe_lite": LATENT,
    "glm_moe_dsa": LATENT,
    "minimax_m2": LOCAL,
    "granitemoe": {"num_local_experts": 8},
    "granitemoeshared": {"num_local_experts": 8, "shared_intermediate_size": 32},
    "gpt_oss": {**LOCAL, "swiglu_limit": 1.0},
    "llama4_text": {**LOCAL, "num_experts_per_tok": 1, "intermediate_size_mlp": 32},
}
TOKENS = torch.arange(3, 27).view(2, 12)


def tiny(family, **changes):
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **COMMON | FAMILIES[family] | changes), experts_implementation="eager"
    )
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 8).topk(2).indices)
        elif any(block in name for block in ("mlp.", "moe.", "feed_forward.")):
            tensor.copy_(torch.randn(tensor.shape) / 8)
    return model.eval()


def logits(model):
    return model(TOKENS, use_cache=False).logits.double()


@pytest.mark.parametrize("family", FAMILIES)
def test_blocks_and_models_match_eager(family, tmp_path):
    model = tiny(family)
    model.save_pretrained(tmp_path)
    expected, x = logits(model), torch.randn(2, 12, 64)
    for index, layer in enumerate(model.model.layers):
        block = next(
            child for name, child in layer.named_children() if name in ("mlp", "block_sparse_moe", "feed_forward")
        )
        if hasattr(block, "experts"):
            own = block(x, input_ids=TOKENS) if family == "deepseek_v4" else block(x)
            own = (own[0] if isinstance(own, tuple) else own).reshape(x.shape) + (
                layer.shared_mlp(x) if family == "granitemoeshared" else 0
            )
            assert error(Layer.from_pretrained(tmp_path, index)(x, TOKENS), own.double()) < 5e-3
    assert 0 < error(logits(moe_cpu.transformers.load(tmp_path, dtype=torch.float32)), expected) < 5e-3
    if family != "llama4_text":  # transformers has no switch for its experts.
        assert (
            0
            < error(logits(AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moe_cpu")), expected)
            < 5e-3
        )


@pytest.mark.parametrize("kind", ["block_fp8", "int4", "mxfp4", "awq", "gptq"])
def test_quantized_checkpoints_stay_packed(kind, tmp_path):
    tiny("qwen2_moe").save_pretrained(tmp_path)
    path, plain, packed = tmp_path / "model.safetensors", {}, {}
    for name, tensor in load_file(path).items():
        tensors = {"": tensor}
        if name.endswith("_proj.weight"):
            tensors, tensor, scheme = stored(kind, tensor.shape)
        plain[name] = tensor
        packed |= {name.removesuffix("weight") + suffix if suffix else name: it for suffix, it in tensors.items()}
    save_file(plain, path)
    expected = logits(AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager"))
    save_file(packed, path)
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": scheme})
    )
    model = moe_cpu.transformers.load(tmp_path, dtype=torch.float32)
    assert error(logits(model), expected) < 5e-3
    assert model.model.layers[0].mlp.experts.nbytes < 1.2 * 8 * 3 * 64 * 32
    assert not [name for name, _ in model.named_parameters() if ".experts." in name]
    with pytest.raises(NotImplementedError, match="cannot be saved"):
        model.save_pretrained(tmp_path / "again")


def test_loading_never_holds_the_float_experts(tmp_path):
    sizes = {"hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 64}
    AutoModelForCausalLM.from_config(
        AutoConfig.for_model("qwen3_moe", **COMMON | sizes), dtype=torch.bfloat16
    ).save_pretrained(tmp_path)
    script = f"""
import re, moe_cpu.transformers, transformers.models.qwen3_moe.modeling_qwen3_moe
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
before = peak()
moe_cpu.transformers.load({str(tmp_path)!r}, quantize="int4", threads=2)
assert peak() - before < 54 + 64, "192 MiB of BF16 make 54 MiB of int4, but the peak rose by %d" % (peak() - before)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_changed_weights_are_repacked():
    model = tiny("mixtral")
    model.set_experts_implementation("moe_cpu")
    experts, results = model.model.layers[0].mlp.experts, [logits(model)]
    experts.down_proj.mul_(3)
    results.append(logits(model))
    experts.gate_up_proj.data = -experts.gate_up_proj.data
    results.append(logits(model))
    model.set_experts_implementation("eager")
    assert error(results[2], logits(model)) < 5e-3 < error(results[0], results[1])


def test_unknown_gates_and_gradients_are_errors():
    for model in tiny("mixtral", hidden_act="mish"), tiny("mixtral"):
        model.model.layers[1].mlp.experts._apply_gate = lambda both: (
            torch.nn.functional.silu(both[:, :32]) * both[:, 32:].clamp(-900, 900)
        )
        model.set_experts_implementation("moe_cpu")
        with pytest.raises(NotImplementedError, match="gate function of MixtralExperts"):
            logits(model)
    with torch.enable_grad(), pytest.raises(RuntimeError, match="needs gradients"):
        logits(model)
