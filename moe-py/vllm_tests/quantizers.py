"""Random weights as each quantizer stores them, with the values that they stand for. Nothing here calls moe_cpu.

Each function takes the outputs and inputs, and gives the tensors by their suffixes, and the values.
"""

from functools import partial

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8 = torch.float8_e4m3fn


def _scales(rows, columns, block, size, dtype=torch.float32):
    """Scales that differ widely, for codes of about `size`, and the scale of each weight."""
    outputs, inputs = block[0] or rows, block[1] or columns
    scales = ((0.3 + 1.4 * torch.rand(-(-rows // outputs), -(-columns // inputs))) / size / columns**0.5).to(dtype)
    return scales, scales.float().repeat_interleave(outputs, 0).repeat_interleave(inputs, 1)[:rows, :columns]


def _words(codes, bits, order=None):
    """Packs the last dimension, low bits first."""
    fields = codes.long().unflatten(-1, (-1, 32 // bits))
    fields = fields if order is None else fields[..., order]
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32).contiguous()


def fp8(rows, columns, block, suffix="weight_scale", shape=None, extra=()):
    codes = (torch.randn(rows, columns) * 50).to(FP8)
    scales, spread = _scales(rows, columns, block, 50)
    tensors = {"weight": codes, suffix: scales if shape is None else scales.reshape(shape)}
    return tensors | {name: torch.rand(()) for name in extra}, codes.float() * spread


def microscaled(rows, columns, bits, suffix="weight"):
    if bits == 8:
        codes = (torch.randn(rows, columns) * 3).to(FP8)
        values = codes.float()
    else:
        nibbles = torch.randint(16, (rows, columns))
        codes, values = _words(nibbles, 4).view(torch.uint8), E2M1[nibbles]
    powers = torch.randint(-7, -4, (rows, columns // 32))
    tensors = {suffix: codes, "weight_scale": (powers + 127).to(torch.uint8)}
    return tensors, values * (2.0**powers).repeat_interleave(32, 1)


def nvfp4(rows, columns, is_modelopt):
    nibbles = torch.randint(16, (rows, columns))
    scales = (50 + 200 * torch.rand(rows, columns // 16)).to(FP8)
    overall = (0.3 + 1.4 * torch.rand(())) / 450 / columns**0.5
    codes = _words(nibbles, 4).view(torch.uint8)
    if is_modelopt:
        tensors = {"weight": codes, "weight_scale_2": overall, "input_scale": torch.rand(())}
    else:
        tensors = {
            "weight_packed": codes,
            "weight_global_scale": 1 / overall[None],
            "input_global_scale": torch.rand(1),
        }
    return tensors | {"weight_scale": scales}, E2M1[nibbles] * scales.float().repeat_interleave(16, 1) * overall


def _integers(rows, columns, bits, group, is_symmetric, dtype):
    """Codes [N, K], zero points and scales [N, G], and the values."""
    middle = 1 << (bits - 1)
    codes = torch.randint(1, 2 * middle, (rows, columns))
    scales, spread = _scales(rows, columns, (1, group), middle * 0.6, dtype)
    zeros = torch.full(scales.shape, middle) if is_symmetric else torch.randint(middle - 2, middle + 3, scales.shape)
    return codes, zeros, scales, (codes - zeros.repeat_interleave(group or columns, 1)) * spread


def awq(rows, columns):
    codes, zeros, scales, values = _integers(rows, columns, 4, 64, False, torch.float16)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": _words(codes.T, 4, order), "qzeros": _words(zeros.T, 4, order), "scales": scales.T}, values


def gptq(rows, columns, bits, group):
    codes, zeros, scales, values = _integers(rows, columns, bits, group, True, torch.float16)
    tensors = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T - 1, bits), "scales": scales.T}
    return tensors | {"g_idx": (torch.arange(columns) // (group or columns)).int()}, values


def pack_quantized(rows, columns, bits, group, is_symmetric=True):
    codes, zeros, scales, values = _integers(rows, columns, bits, group, is_symmetric, torch.bfloat16)
    tensors = {"weight_packed": _words(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(codes.shape)}
    return tensors | ({} if is_symmetric else {"weight_zero_point": _words(zeros.T, bits).T}), values


def int8(rows, columns):
    codes, _, scales, values = _integers(rows, columns, 8, None, True, torch.bfloat16)
    return {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}, values


# The modules that stay floats.
_FLOATS = ["lm_head"] + [f"model.layers.{at}.mlp.{name}" for at in (0, 1) for name in ("gate", "shared_expert_gate")]


def _compressed(stored, kind, bits, strategy, activations=None, **more):
    weights = {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": True} | more
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "format": stored, "config_groups": {"a": group}, "ignore": _FLOATS}


def _modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": _FLOATS} | more


def _gptq(bits, group):
    return {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": False, "sym": True}


_BY_TOKEN = {"type": "int", "num_bits": 8, "strategy": "token", "dynamic": True}
# Each format's function and `quantization_config`.
FORMATS = {
    "fp8-block": (
        partial(fp8, block=(128, 128), suffix="weight_scale_inv"),
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    ),
    "fp8-tensor": (
        partial(fp8, block=(None, None), shape=(), extra=["input_scale"]),
        {"quant_method": "fp8", "activation_scheme": "static"},
    ),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}),
    "gptq4": (partial(gptq, bits=4, group=32), _gptq(4, 32)),
    "gptq4-channel": (partial(gptq, bits=4, group=None), _gptq(4, -1)),
    "gptq8": (partial(gptq, bits=8, group=128), _gptq(8, 128)),
    "ct-int4": (
        partial(pack_quantized, bits=4, group=32),
        _compressed("pack-quantized", "int", 4, "group", group_size=32),
    ),
    "ct-int4-zeros": (
        partial(pack_quantized, bits=4, group=64, is_symmetric=False),
        _compressed("pack-quantized", "int", 4, "group", group_size=64, symmetric=False),
    ),
    "ct-int8-packed": (partial(pack_quantized, bits=8, group=None), _compressed("pack-quantized", "int", 8, "channel")),
    "ct-int8": (int8, _compressed("int-quantized", "int", 8, "channel", _BY_TOKEN)),
    "ct-fp8-tensor": (
        partial(fp8, block=(None, None), shape=(1,)),
        _compressed("float-quantized", "float", 8, "tensor"),
    ),
    "ct-fp8-channel": (partial(fp8, block=(1, None)), _compressed("float-quantized", "float", 8, "channel")),
    "ct-fp8-block": (
        partial(fp8, block=(128, 128)),
        _compressed("float-quantized", "float", 8, "block", block_structure=[128, 128]),
    ),
    "ct-mxfp8": (partial(microscaled, bits=8), _compressed("mxfp8-quantized", "float", 8, "group", group_size=32)),
    "ct-mxfp4": (
        partial(microscaled, bits=4, suffix="weight_packed"),
        _compressed("mxfp4-pack-quantized", "float", 4, "group", group_size=32),
    ),
    "ct-nvfp4": (
        partial(nvfp4, is_modelopt=False),
        _compressed("nvfp4-pack-quantized", "float", 4, "tensor_group", group_size=16),
    ),
    "modelopt-nvfp4": (partial(nvfp4, is_modelopt=True), _modelopt("NVFP4", group_size=16)),
    "modelopt-fp8": (partial(fp8, block=(None, None), shape=(), extra=["input_scale"]), _modelopt("FP8")),
    "modelopt-fp8-channel": (partial(fp8, block=(1, None), shape=(-1,)), _modelopt("FP8_PER_CHANNEL_PER_TOKEN")),
    "modelopt-mxfp8": (partial(microscaled, bits=8), _modelopt("MXFP8")),
}
