"""Experts in float64, and quantized weights with the values that they stand for. Nothing here calls moe_cpu."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
ACTIVATIONS = {
    "silu": lambda a, u: F.silu(a) * u,
    "gelu": lambda a, u: F.gelu(a) * u,
    "gelu_tanh": lambda a, u: F.gelu(a, approximate="tanh") * u,
    "swigluoai": lambda a, u: a.clamp(max=7) * torch.sigmoid(1.702 * a.clamp(max=7)) * (u.clamp(-7, 7) + 1),
    "swiglustep": lambda a, u: F.silu(a).clamp(max=7) * u.clamp(-7, 7),
    "relu2_no_mul": lambda a, u: u.relu() ** 2,
    "situ": lambda a, u: 4 * torch.tanh(a / 4) * torch.sigmoid(a) * 25 * torch.tanh(u / 25),
}


def error(found, expected):
    return float((torch.as_tensor(found).double() - expected).norm() / expected.norm())


def routing(tokens, experts, top_k):
    weights, ids = torch.randn(tokens, experts).topk(top_k)
    return ids, weights


def mixture(x, ids, weights, gate, up, down, activation="silu", biases=(None, None, None), limit=None):
    """Weights are [E, N, K]. An id outside them adds nothing."""

    def linear(value, which, expert):
        bias = biases[which]
        return F.linear(
            value, (gate, up, down)[which][expert].double(), None if bias is None else bias[expert].double()
        )

    output = torch.zeros(x.shape, dtype=torch.float64)
    for expert in range(len(down)):
        token, slot = torch.where(ids == expert)
        a, u = (linear(x[token].double(), which, expert) for which in (0, 1))
        if limit:
            a, u = a.clamp(max=limit), u.clamp(-limit, limit)
        output.index_add_(0, token, linear(ACTIVATIONS[activation](a, u), 2, expert) * weights[token, slot, None])
    return output


def quantized(kind, shape):
    """Random codes, scales and values of weights [..., N, K]."""
    *stack, rows, columns = shape
    size = columns**-0.5
    if kind in ("fp8", "block_fp8"):
        codes = (torch.randn(shape) * 50).to(torch.float8_e4m3fn)
        blocks = [-(-rows // 128), -(-columns // 128)] if kind == "block_fp8" else [1, 1]
        scales = (0.5 + torch.rand(*stack, *blocks)) * size / 50
        spread = scales.repeat_interleave(128, -1).repeat_interleave(128, -2)[..., :rows, :columns]
        return codes, scales, codes.float() * (spread if kind == "block_fp8" else scales)
    nibbles = torch.randint(16, shape, dtype=torch.uint8)
    codes = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    if kind == "mxfp4":
        scales = torch.randint(120, 123, (*stack, rows, columns // 32), dtype=torch.uint8)
        return codes, scales, E2M1[nibbles.long()] * (2.0 ** (scales.float() - 127)).repeat_interleave(32, -1)
    scales = ((0.5 + torch.rand(*stack, rows, columns // 32)) * size / 4).bfloat16()
    return codes, scales, (nibbles.float() - 8) * scales.float().repeat_interleave(32, -1)


def _nvfp4(rows, columns):
    nibbles = torch.randint(16, (rows, columns), dtype=torch.uint8)
    scales = (50 + 200 * torch.rand(rows, columns // 16)).to(torch.float8_e4m3fn)
    overall = (0.5 + torch.rand(())) * columns**-0.5 / 400
    tensors = {"weight": nibbles[:, ::2] | nibbles[:, 1::2] << 4, "weight_scale": scales, "weight_scale_2": overall}
    values = E2M1[nibbles.long()] * scales.float().repeat_interleave(16, 1) * overall
    return tensors | {"input_scale": torch.rand(())}, values, {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def _mxfp8(rows, columns):
    codes = (torch.randn(rows, columns) * 50).to(torch.float8_e4m3fn)
    scales = torch.randint(116, 120, (rows, columns // 32), dtype=torch.uint8)
    values = codes.float() * (2.0 ** (scales.float() - 127)).repeat_interleave(32, 1)
    return {"weight": codes, "weight_scale_inv": scales}, values, {"quant_method": "mxfp8"}


def _gptq8(rows, columns):
    codes = torch.randint(256, (rows, columns), dtype=torch.uint8)
    zeros = torch.randint(100, 156, (columns // 32, rows), dtype=torch.uint8)
    scales = ((0.5 + torch.rand(zeros.shape)) * columns**-0.5 / 74).half()
    tensors = {"qweight": codes.view(torch.int32).T.contiguous(), "qzeros": (zeros - 1).view(torch.int32)}
    values = (codes.float() - zeros.T.repeat_interleave(32, 1)) * scales.T.repeat_interleave(32, 1)
    return tensors | {"scales": scales}, values, {"quant_method": "gptq", "bits": 8, "group_size": 32, "sym": False}


def _channel_fp8(rows, columns):
    codes = (torch.randn(rows, columns) * 50).to(torch.float8_e4m3fn)
    scales = ((0.5 + torch.rand(rows, 1)) * columns**-0.5 / 50).bfloat16()
    group = {"weights": {"num_bits": 8, "strategy": "channel", "type": "float"}}
    config = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"a": group}}
    return {"weight": codes, "weight_scale": scales}, codes.float() * scales.float(), config


def _symmetric_gptq(rows, columns):
    tensors, values, config = stored("gptq", (rows, columns))
    index = torch.arange(columns, dtype=torch.int32) // 32
    return tensors | {"g_idx": index}, values, config | {"sym": True, "desc_act": False}


OTHERS = {"nvfp4": _nvfp4, "mxfp8": _mxfp8, "gptq8": _gptq8, "channel_fp8": _channel_fp8, "gptq_sym": _symmetric_gptq}


def stored(kind, shape):
    """The tensors of one projection by their suffixes, its values, and the quantization_config."""
    if kind == "bf16":
        weight = (torch.randn(shape) * shape[1] ** -0.5).bfloat16()
        return {"weight": weight}, weight.float(), None
    if kind in OTHERS:
        return OTHERS[kind](*shape)
    codes, scales, values = quantized("int4" if kind in ("awq", "gptq") else kind, shape)
    if kind == "block_fp8":
        return (
            {"weight": codes, "weight_scale_inv": scales},
            values,
            {"quant_method": "fp8", "weight_block_size": [128, 128]},
        )
    if kind in ("int4", "mxfp4"):
        group = {"weights": {"num_bits": 4, "group_size": 32, "type": "int" if kind == "int4" else "float"}}
        config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"a": group}}
        return {"weight_packed": codes.view(torch.int32), "weight_scale": scales}, values, config
    words = codes.view(torch.int32).T.contiguous()
    if kind == "awq":
        nibbles = (
            torch.stack([codes & 15, codes >> 4], -1)
            .flatten(1)
            .T.reshape(shape[1], -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        )
        words = (nibbles[..., ::2] | nibbles[..., 1::2] << 4).flatten(1).contiguous().view(torch.int32)
    zeros = torch.full((shape[1] // 32, shape[0] // 2), 0x88 if kind == "awq" else 0x77, dtype=torch.uint8)
    tensors = {"qweight": words, "qzeros": zeros.view(torch.int32), "scales": scales.T.contiguous()}
    return tensors, values, {"quant_method": kind, "bits": 4, "group_size": 32}


def checkpoint(folder, kind="bf16", experts=7, layers=1, hidden=128, width=64):
    """Saves a Qwen2-MoE model's blocks with k = 2. Returns gate, up and down of each layer."""
    tensors, values = {}, []
    for layer in range(layers):
        block, dense = f"model.layers.{layer}.mlp", {"gate_proj": [], "up_proj": [], "down_proj": []}
        for expert in [*(f"experts.{at}" for at in range(experts)), "shared_expert"]:
            for name, all_experts in dense.items():
                own, weight, config = stored(kind, (hidden, width) if name == "down_proj" else (width, hidden))
                tensors |= {f"{block}.{expert}.{name}.{suffix}": tensor for suffix, tensor in own.items()}
                all_experts.append(weight)
        tensors |= {
            f"{block}.gate.weight": torch.randn(experts, hidden),
            f"{block}.shared_expert_gate.weight": torch.randn(1, hidden) / 9,
        }
        values.append([torch.stack(weights[:experts]) for weights in dense.values()])
    save_file(tensors, folder / "model.safetensors")
    sizes = {"hidden_size": hidden, "moe_intermediate_size": width, "shared_expert_intermediate_size": width}
    counts = {"num_experts": experts, "num_experts_per_tok": 2, "num_hidden_layers": layers}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "qwen2_moe", "quantization_config": config, **sizes, **counts})
    )
    return values
