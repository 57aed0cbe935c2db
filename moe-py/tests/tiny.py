"""Tiny random models of every type in transformers that has experts."""

import dataclasses
import inspect

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig

TOKENS = torch.arange(3, 27).view(2, 12)
# Each value, with the keys that get it in any config that has them.
_SIZES = {
    1: "first_k_dense_replace num_dense_layers depth attn_layer_offset n_groups",
    2: """num_hidden_layers num_layers n_layers num_decoder_layers encoder_layers decoder_layers num_experts_per_tok
        moe_topk moe_k top_k_experts topk_group num_attention_heads num_key_value_heads num_heads n_heads o_groups
        encoder_attention_heads decoder_attention_heads swa_num_attention_heads swa_num_key_value_heads index_n_heads
        linear_num_heads linear_num_key_heads linear_num_value_heads mamba_n_heads mamba_num_heads attn_layer_period""",
    4: "n_group",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts",
    16: "mamba_d_state ssm_state_size mamba_chunk_size chunk_size linear_key_head_dim linear_value_head_dim",
    32: "moe_intermediate_size expert_ffn_hidden_size q_lora_rank kv_lora_rank o_lora_rank linear_head_dim",
    64: """vocab_size unpadded_vocab_size vocab_size_per_layer_input hidden_size d_model out_hidden_size output_dim
        text_hidden_size projector_hidden_size projection_hidden_dim projection_intermediate_size adapter_out_dim
        adapter_in_dim adapter_input_size shared_expert_intermediate_size shared_intermediate_size share_expert_dim
        shared_experts_intermediate_size moe_shared_expert_intermediate_size downsample_hidden_size
        vision_output_dim projector_input_dim projector_output_dim output_proj_dims""",
    96: """intermediate_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size d_ff mlp_dim
        mlp_only_intermediate_size ffn_hidden_size encoder_ffn_dim decoder_ffn_dim""",
}
_SMALL = {key: value for value, keys in _SIZES.items() for key in keys.split()}
_SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_MIXED = {"mlp_layer_types": ["dense", "sparse"]}

# What the shrunken config of a type needs beside those, or what makes its block less usual.
CHANGES = {
    "bailing_hybrid": {
        "layer_group_size": 2,
        "expert_swiglu_limit_list": [0, 1],
        "share_expert_swiglu_limit_list": [0, 2],
    },
    "beam": _MIXED,
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 8, "moe_top_k": 2},
    },
    "deepseek_ocr2_text": _MIXED,
    "deepseek_v2": {"topk_method": "group_limited_greedy", "routed_scaling_factor": 3.0},
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"], "swiglu_limit": 1.0},
    "doge": {"is_moe": True, "num_experts": 16},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_vision_encoder": {"pyramid_num_routed": [0, 8]},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [32, 64], "hidden_size": 256},
    "flint": {"mlp_only_layers": [0]},
    "gemma4_text": {"enable_moe_block": True},
    "glm4v_moe_text": {"head_dim": 128},
    "glm5_next_text": {**_MIXED, "swiglu_limit": 1.0},
    "gpt_oss": {"swiglu_limit": 1.0},
    "granitemoehybrid": _HYBRID,
    "hunyuan_v1_moe": {"head_dim": 32},
    "hy_v4": {"swiglu_limit": 1.0},
    "inkling_vision": {"patch_size": 2, "num_hidden_layers": 3},
    "kolibri1_1": {"index_num_heads": 1, "mlp_only_layers": [0]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "routed_scaling_factor": 1.5},
    "llama4_text": {"num_experts_per_tok": 1},
    "longcat_flash": {"zero_expert_num": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "minimax_m3_vl_text": {**_MIXED, "swiglu_limit": 1.0, "swiglu_alpha": 1.5},
    "mistral4": {"routed_scaling_factor": 1.5},
    "muse_spark_audio": {"patch_sizes": [2, 2], "hidden_sizes": [32, 64], "depths": [1, 1]},
    "muse_spark_text": {"moe_hidden_size": 32},
    "nemotron_h": {"layers_block_type": ["full_attention", "moe"]},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "olmoe": {"hidden_act": "gelu_pytorch_tanh"},
    "phimoe": {"router_jitter_noise": 0.2},
    "qwen3_moe": {"norm_topk_prob": True, "hidden_act": "gelu"},
    "qwen3_next": _HYBRID,
    "qwen3_5_moe_text": _HYBRID,
    "step3p5": {
        **_MIXED,
        "sliding_window": 8,
        "swiglu_limits": [0, 1.0],
        "swiglu_limits_shared": [0, 2.0],
        "moe_router_scaling_factor": 3.0,
    },
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "unlimited_ocr_sam_vision_model": {"downsample_channels": [32, 64]},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(kind):
    """The keys of a small config of this class, those of the configs within it included."""
    keys = {field.name: _SMALL[field.name] for field in dataclasses.fields(kind) if field.name in _SMALL}
    for name in kind.sub_configs:
        if isinstance(inner := getattr(kind(), name), PreTrainedConfig):
            keys[name] = _shrunk(type(inner)) | {"model_type": inner.model_type}
    return keys | CHANGES.get(kind.model_type, {})


def _class_of(kind):
    for task in "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "TOKEN_CLASSIFICATION":
        if kind in (classes := getattr(transformers, f"MODEL_FOR_{task}_MAPPING")):
            return classes[kind]
    return transformers.MODEL_MAPPING[kind]


def tiny(model_type, **changes):
    kind = CONFIG_MAPPING[model_type]
    keys = _shrunk(kind)
    keys.get("text_config", keys).update(changes)
    model = _class_of(kind)._from_config(kind(**keys), experts_implementation="eager")
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 8).topk(2).indices)
        elif name.endswith("balancing_biases"):
            continue  # transformers resets Zaya's as it loads them.
        elif "norm" in name or name.endswith("scale"):
            tensor.add_(torch.rand(tensor.shape) / 2)
        elif any(
            block in name
            for block in ("mlp.", "moe.", "feed_forward.", "ffn.", "experts.", "router.", ".gate.", "latent")
        ):
            tensor.copy_(torch.randn(tensor.shape) / 8)
    return model.eval()


def logits(model, tokens=TOKENS):
    """They also have `choices`: what each call of any experts has chosen for each token."""
    tokens, choices = tokens.to(model.device), []
    more = {"decoder_input_ids": tokens} if "decoder_input_ids" in inspect.signature(model.forward).parameters else {}

    def record(_, arguments, keywords):
        given = (it for it in (*arguments, *keywords.values()) if torch.is_tensor(it) and not it.is_floating_point())
        choices.extend(it.cpu().sort().values for it in given if it.ndim == 2 and len(it) == tokens.numel())

    experts = [it for it in model.modules() if hasattr(it, "is_concatenated")]
    hooks = [it.register_forward_pre_hook(record, with_kwargs=True) for it in experts]
    try:
        found = model(input_ids=tokens, use_cache=False, **more).logits.double().cpu()
    finally:
        for hook in hooks:
            hook.remove()
    found.choices = choices
    return found


def usual_error(found, expected):
    """The worst error of any token, apart from those for which rounding has turned a router's near tie.

    The later tokens of a sequence attend to such a one, and are left out too, as long as half of all remain.
    """
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    is_turned = torch.zeros(errors.shape, dtype=torch.bool)
    for own, theirs in zip(*(getattr(it, "choices", []) for it in (found, expected)), strict=False):
        is_turned |= (own != theirs).any(-1).view(errors.shape)
    candidates = errors[is_turned.cumsum(-1) == 0], errors[~is_turned], errors
    return float(next(it for it in candidates if 2 * it.numel() >= errors.numel()).max())
