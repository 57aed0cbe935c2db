"""`load` on quantized and large models."""

import json
import subprocess
import sys

import moe_cpu.transformers
import pytest
import torch
from moe_cpu import Layer
from reference import error, stored
from safetensors.torch import load_file, save_file
from tiny import logits, tiny, usual_error
from transformers import AutoConfig, AutoModelForCausalLM, MixtralConfig, MixtralForCausalLM


@pytest.mark.parametrize("kind", ["block_fp8", "int4", "mxfp4", "awq", "gptq", "gptq8", "nvfp4", "mxfp8"])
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
    assert usual_error(logits(model), expected) < 5e-3
    assert model.model.layers[0].mlp.experts.nbytes < 1.25 * 8 * 3 * 64 * 32
    model.save_pretrained(tmp_path / "again")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "again", experts_implementation="eager")
    assert usual_error(logits(again), expected) < 1e-5


def fused_nvfp4(experts, inputs, outputs):
    """ModelOpt's form for Llama-4: inputs first, and one global scale for all experts."""
    tensors, values, scheme = stored("nvfp4", (experts * outputs, inputs))
    tensors = {"" if key == "weight" else f"_{key}": it for key, it in tensors.items()}
    return tensors, values, scheme


def fused_fp8(experts, inputs, outputs):
    """Qwen3-VL's form: inputs first in the scales too, which here are for blocks of 32."""
    codes = (torch.randn(experts * outputs, inputs) * 50).to(torch.float8_e4m3fn)
    scales = (0.5 + torch.rand(experts * outputs // 32, inputs // 32)) / 400
    values = codes.float() * scales.kron(torch.ones(32, 32))
    return {"": codes, "_scale_inv": scales}, values, {"quant_method": "fp8", "weight_block_size": [32, 32]}


@pytest.mark.parametrize(("kind", "make"), [("llama4_text", fused_nvfp4), ("qwen3_vl_moe", fused_fp8)])
def test_quantized_tensors_of_all_experts_with_their_inputs_first(kind, make, tmp_path):
    model = tiny(kind, intermediate_size=96, moe_intermediate_size=96)
    model.save_pretrained(tmp_path)
    path, x = tmp_path / "model.safetensors", torch.randn(5, 64)
    plain, packed = load_file(path), load_file(path)
    for name in [name for name in plain if ".experts." in name]:
        tensors, values, scheme = make(8, *((96, 64) if name.endswith("down_proj") else (64, 192)))
        for suffix, it in tensors.items():
            packed[name + suffix] = it.unflatten(0, (8, -1)).mT.contiguous() if it.ndim else it
        plain[name] = values.unflatten(0, (8, -1)).mT.contiguous()
    save_file(plain, path)
    eager = type(model).from_pretrained(tmp_path)
    of_layer = Layer.from_pretrained(tmp_path, 1, isa="portable")(x)
    save_file(packed, path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    assert error(Layer.from_pretrained(tmp_path, 1)(x), of_layer.double()) < 5e-3
    loaded = moe_cpu.transformers.load(tmp_path, dtype=torch.float32)
    assert usual_error(logits(loaded), logits(eager)) < 5e-3


def test_a_type_that_the_caller_has_registered(tmp_path):
    class Config(MixtralConfig):
        model_type = "unheard_of_moe"

    class Model(MixtralForCausalLM):
        config_class = Config

    AutoConfig.register(Config.model_type, Config)
    AutoModelForCausalLM.register(Config, Model)
    model = tiny(Config.model_type, hidden_act="gelu")
    model.save_pretrained(tmp_path)
    loaded = moe_cpu.transformers.load(tmp_path, dtype=torch.float32)
    assert type(loaded) is Model and 0 < usual_error(logits(loaded), logits(model)) < 5e-3


def test_a_tensor_among_the_experts_that_nobody_reads_is_refused(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    path, name = tmp_path / "model.safetensors", "model.layers.1.block_sparse_moe.experts.3.w1.gain"
    save_file(load_file(path) | {name: torch.ones(())}, path)
    with pytest.raises(ValueError, match=f"{name} is not understood"):
        moe_cpu.transformers.load(tmp_path)


def test_loading_never_holds_the_float_experts(tmp_path):
    tiny("qwen3_moe", hidden_size=512, moe_intermediate_size=512, num_experts=64).bfloat16().save_pretrained(tmp_path)
    script = f"""
import re, moe_cpu.transformers, transformers.models.qwen3_moe.modeling_qwen3_moe
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
before = peak()
moe_cpu.transformers.load({str(tmp_path)!r}, quantize="int4", threads=2)
assert peak() - before < 54 + 64, "192 MiB of BF16 make 54 MiB of int4, but the peak rose by %d" % (peak() - before)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
