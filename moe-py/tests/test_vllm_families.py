"""The families that transformers lacks, against float64 versions of what vLLM 0.36 computes."""

import json

import pytest
import torch
import torch.nn.functional as F
from moe_cpu import Layer
from reference import error, stored
from safetensors.torch import save_file

H, LATENT, WIDTH, EXPERTS, TOP_K = 96, 64, 32, 8, 3


class Block:
    """The tensors of a block, drawn as they are asked for."""

    def __init__(self, prefix):
        self.prefix, self.tensors = prefix, {}

    def vector(self, name, size):
        self.tensors[name] = torch.rand(size) + 0.5
        return self.tensors[name].double()

    def linear(self, name, outputs, inputs, kind="bf16"):
        own, values, _ = stored(kind, (outputs, inputs))
        self.tensors |= {f"{name}.{suffix}": it for suffix, it in own.items()}
        return lambda x: F.linear(x, values.double())

    def expert(self, name, hidden, width, function, kind="bf16", names=("w1", "w3", "w2")):
        gate, up = (self.linear(f"{name}.{it}", width, hidden, kind) for it in names[:2])
        down = self.linear(f"{name}.{names[2]}", hidden, width, kind)
        return lambda x: down(function(gate(x), up(x)))

    def save(self, folder, config):
        save_file({f"{self.prefix}.{name}": it for name, it in self.tensors.items()}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))


def routed(experts, x, scores, bias, scale):
    ids = (scores + bias).topk(TOP_K).indices
    weights = torch.zeros_like(scores).scatter(1, ids, scores.gather(1, ids))
    weights *= scale / weights.sum(1, keepdim=True)
    return sum(expert(x) * weights[:, [at]] for at, expert in enumerate(experts))


@pytest.mark.parametrize(("has_norm", "cap", "shared"), [(True, 1.5, 2), (False, None, 0)])
def test_kimi_k3(has_norm, cap, shared, tmp_path):
    def situ(gate, up):
        return 2 * torch.tanh(gate / 2) * gate.sigmoid() * (cap * torch.tanh(up / cap) if cap else up)

    block, x = Block("language_model.model.layers.1.block_sparse_moe"), 2 * torch.randn(20, H).double()
    experts = [block.expert(f"experts.{at}", LATENT, WIDTH, situ, "mxfp4") for at in range(EXPERTS)]
    scores, bias = block.linear("gate", EXPERTS, H)(x).sigmoid(), block.vector("gate.e_score_correction_bias", EXPERTS)
    expected = routed(experts, block.linear("routed_expert_down_proj", LATENT, H)(x), scores, bias, 1.5)
    if has_norm:
        expected = F.rms_norm(expected, [LATENT], block.vector("routed_expert_norm.weight", LATENT), 1e-3)
    expected = block.linear("routed_expert_up_proj", H, LATENT)(expected)
    if shared:
        names = ("gate_proj", "up_proj", "down_proj")
        expected += block.expert("shared_experts", H, shared * WIDTH, situ, names=names)(x)
    text = {"model_type": "kimi_linear", "num_hidden_layers": 2, "hidden_size": H, "moe_intermediate_size": WIDTH}
    text |= {"num_experts": EXPERTS, "num_experts_per_token": TOP_K, "num_shared_experts": shared or None}
    text |= {"routed_expert_hidden_size": LATENT, "latent_moe_use_norm": has_norm, "rms_norm_eps": 1e-3}
    text |= {"hidden_act": "situ", "activation_situ_beta": 2, "activation_situ_linear_beta": cap}
    text |= {"routed_scaling_factor": 1.5, "quantization_config": stored("mxfp4", (32, 32))[2]}
    block.save(tmp_path, {"model_type": "kimi_k3", "text_config": text})

    for parts in 1, 2:
        assert error(Layer.from_pretrained(tmp_path, 1, isa="portable", parts=parts)(x.float()), expected) < 1e-5
    assert error(Layer.from_pretrained(tmp_path, 1)(x.float()), expected) < 5e-3


@pytest.mark.parametrize(("prefix", "layer"), [("layers.1.ffn", 1), ("mtp.0.ffn", 2)])
def test_deepseek_v41(prefix, layer, tmp_path):
    def clamped(gate, up):
        return F.silu(gate.clamp(max=1)) * up.clamp(-1, 1)

    block, x, ids = Block(prefix), torch.randn(20, H).double(), torch.arange(20)
    experts = [block.expert(f"experts.{at}", H, WIDTH, clamped, "mxfp4") for at in range(EXPERTS)]
    scores = F.softplus(block.linear("gate", EXPERTS, H)(x)).sqrt()
    of_text, of_images = block.vector("gate.bias", EXPERTS), block.vector("gate.bias_vl", EXPERTS)
    shared = block.expert("shared_experts", H, WIDTH, clamped, "mxfp8")(x)
    config = {"model_type": "deepseek_v41", "num_hidden_layers": 2, "hidden_size": H, "moe_intermediate_size": WIDTH}
    config |= {"n_routed_experts": EXPERTS, "num_experts_per_tok": TOP_K, "routed_scaling_factor": 1.5}
    config |= {"swiglu_limit": 1, "image_token_id": 7}
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [1, 32], "expert_dtype": "fp4"}
    block.save(tmp_path, config)

    ours = Layer.from_pretrained(tmp_path, layer)
    bias = torch.where(((ids >= 7) & (ids < 12))[:, None], of_images, of_text)
    assert error(ours(x.float(), ids), routed(experts, x, scores, bias, 1.5) + shared) < 5e-3
    assert error(ours(x.float()), routed(experts, x, scores, of_text, 1.5) + shared) < 5e-3
    assert error(ours(x.float()), ours(x.float(), ids).double()) > 0.1
