"""Tiny checkpoints, and the log-probabilities that transformers gives in float32 for their dequantized twins."""

import json
import re

import torch
from quantizers import FORMATS, microscaled
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 320
PROMPTS = [[(7 * at * at + 31 * length) % 300 + 3 for at in range(length)] for length in (48, 9, 70, 25)]
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_OF_FAMILY = {
    "qwen2_moe": {"num_experts": 6, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 512},
    "granitemoe": {"num_local_experts": 6, "tie_word_embeddings": True, "attention_multiplier": 0.125},
    # Five blocks of 32 do not divide among two ranks.
    "gpt_oss": {"num_local_experts": 6, "head_dim": 64, "intermediate_size": 160, "sliding_window": 32},
    # vLLM's MLA for CPUs has just these sizes of a head.
    "deepseek_v3": {
        **{"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 128, "q_lora_rank": 128},
        **{"first_k_dense_replace": 1, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "routed_scaling_factor": 1.0},
        **{"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    },
    "llama4_text": {"num_local_experts": 6, "num_experts_per_tok": 1, "head_dim": 64, "intermediate_size_mlp": 256},
}


def make(folder, family="qwen2_moe", kind=None, quantized=r"_proj\w*\.weight$", stated=None, **changes):
    """Saves a checkpoint whose `quantized` tensors are in the format `kind`, and its twin in `twin/`.

    Returns the twin's log-probabilities.
    """
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **_COMMON | _OF_FAMILY[family] | changes))
    for name, tensor in model.state_dict().items():
        if "norm" not in name:
            # With large logits, a token's last expert has little weight, so a near tie for that place hardly matters.
            size = 0.25 if re.search(r"\.(gate|router)\.", name) else 0.2 if tensor.ndim == 1 else 0.05
            tensor.copy_((torch.randn(tensor.shape) * size).bfloat16())
    model.save_pretrained(folder / "twin")
    twin, stored = load_file(folder / "twin/model.safetensors"), {}
    for name, tensor in twin.items():
        if kind == "mxfp4" and re.search(r"experts\.\w+_proj$", name):
            tensors, twin[name] = _gpt_oss_experts(*tensor.shape)
            stored |= {name + suffix: it for suffix, it in tensors.items()}
        elif kind in FORMATS and re.search(quantized, name):
            tensors, twin[name] = FORMATS[kind][0](*tensor.shape)
            stored |= {name.removesuffix("weight") + suffix: it for suffix, it in tensors.items()}
        else:
            stored[name] = tensor.bfloat16()
    save(twin, folder / "twin/model.safetensors")
    save(stored, folder / "model.safetensors")
    expected = log_probabilities(AutoModelForCausalLM.from_pretrained(folder / "twin", experts_implementation="eager"))
    config = json.loads((folder / "twin/config.json").read_text()) | {"dtype": "bfloat16"}
    if kind:
        scheme = FORMATS[kind][1] if kind in FORMATS else {"quant_method": kind}
        config["quantization_config"] = scheme | (stated or {})
    (folder / "config.json").write_text(json.dumps(config))
    return expected


def save(tensors, path):
    save_file({name: it.contiguous().clone() for name, it in tensors.items()}, path, {"format": "pt"})


def _gpt_oss_experts(experts, inputs, outputs):
    tensors, values = microscaled(experts * outputs, inputs, 4)
    blocks, scales = (
        tensors["weight"].view(experts, outputs, -1, 16),
        tensors["weight_scale"].view(experts, outputs, -1),
    )
    return {"_blocks": blocks, "_scales": scales}, values.view(experts, outputs, inputs).mT


@torch.no_grad()
def log_probabilities(model):
    """Of each token of the prompts after the first."""
    found = []
    for prompt in map(torch.tensor, PROMPTS):
        logits = model(prompt[None]).logits[0, :-1]
        found += logits.log_softmax(-1).gather(1, prompt[1:, None]).flatten().tolist()
    return torch.tensor(found)


def distance(found, expected):
    return float((torch.as_tensor(found) - torch.as_tensor(expected)).abs().mean())
