"""The form of a layer's weights, as one of vLLM's quantization configs has it.

vLLM's own methods would say the same, but on most CPUs they raise as they are made, for want of a kernel.
"""

import re
from collections.abc import Callable
from typing import Any

from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.utils import gptq_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from . import _forms as forms
from ._forms import ALL, Form


class Unsupported(Exception):
    """Why a layer stays vLLM's."""


def form_of(config: Any, layer: Any, prefix: str) -> Form | None:
    """For experts, a dense layer or an output head. None stands for floats."""
    if config is None:
        return None
    if config.online_quantization_config is not None:
        raise Unsupported("vLLM quantizes it as it loads")
    if config.get_name() not in _READERS:
        raise Unsupported(f"its quantization is {config.get_name()}")
    return _READERS[config.get_name()](config, layer, prefix)


def _group(size: int | None) -> int | None:
    return size if size and size > 0 else ALL


def _fp8(config: Any, layer: Any, prefix: str) -> Form | None:
    rules = config.ignored_layers, config.packed_modules_mapping
    if isinstance(layer, ParallelLMHead) or is_layer_skipped(
        prefix, *rules, match_mode=config.ignored_layers_match_mode
    ):
        return None
    if isinstance(layer, RoutedExperts) and config.store_dtype == "mxfp4":
        return forms.mxfp4()
    if config.weight_block_size is None:
        return forms.fp8(ALL, ALL)
    outputs, inputs = config.weight_block_size
    return forms.fp8(outputs, inputs, "weight_scale_inv")


def _mxfp4(config: Any, layer: Any, prefix: str) -> Form | None:
    return forms.mxfp4() if isinstance(layer, RoutedExperts) else None


def _awq(config: Any, layer: Any, prefix: str) -> Form | None:
    if isinstance(layer, ParallelLMHead) and not config.lm_head_quantized:
        return None
    fused = {} if isinstance(layer, RoutedExperts) else config.packed_modules_mapping
    if is_layer_skipped(prefix, config.modules_to_not_convert, fused, match_mode="substring"):
        return None
    version = str(config.full_config.get("version", "gemm")).lower()
    if version != "gemm" or not config.zero_point:
        raise Unsupported(f"it is AWQ {version}, with zero_point {config.zero_point}")
    return forms.awq(_group(config.group_size))


def _gptq(config: Any, layer: Any, prefix: str) -> Form | None:
    if isinstance(layer, ParallelLMHead) and not config.lm_head_quantized:
        return None
    listed = config.modules_in_block_to_quantize
    if isinstance(layer, RoutedExperts):
        is_listed = _lists_experts(listed, prefix)
    else:
        is_listed = gptq_utils.is_layer_gptq_quantized(prefix, listed, config.packed_modules_mapping)
    rule = gptq_utils.get_dynamic_override(config, prefix)
    if not is_listed or rule is False:
        return None
    stated = {"bits": config.weight_bits, "group_size": config.group_size, "sym": config.is_sym} | (rule or {})
    stored = config.full_config.get("checkpoint_format") or config.full_config.get("format") or "gptq"
    packing = {"gptq": "gptq-v1", "gptq_v2": "gptq-v2"}.get(stored)
    if packing is None or stated["bits"] not in (4, 8):
        raise Unsupported(f"it is GPTQ of {stated['bits']} bits in the format {stored}")
    return forms.gptq(stated["bits"], _group(stated["group_size"]), packing, stated["sym"])


def _lists_experts(listed: list[Any], prefix: str) -> bool:
    """Whether GPTQ's list of quantized modules has these experts. A list without any experts says nothing of them.

    Its names may be whole or start within a layer, and may be in lists of their own.
    """
    names = (name for entry in listed or [] for name in ([entry] if isinstance(entry, str) else entry))
    modules = {found[0] for name in names if (found := re.match(r"(.*?\.)??experts(?=\.|$)", name))}
    # Some models give the block around the experts as their prefix.
    return not modules or any(f".{prefix}".endswith(f".{it}") or it.startswith(f"{prefix}.") for it in modules)


def _compressed_tensors(config: Any, layer: Any, prefix: str) -> Form | None:
    if config.transform_config:
        raise Unsupported("its inputs or outputs are transformed")
    names = [prefix]
    if isinstance(layer, RoutedExperts):
        config._add_fused_moe_to_target_scheme_map()
        projections = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
        names = [f"{prefix}.0.{it}" for it in projections if it is not None]
    found = {_compressed_form(config.get_scheme_dict(layer, name)) for name in names}
    if len(found) > 1:
        raise Unsupported("its projections differ in their formats")
    return found.pop()


def _compressed_form(scheme: dict[str, Any] | None) -> Form | None:
    if not scheme or scheme["weights"] is None:
        return None
    weights = scheme["weights"]
    kind, group = (weights.type, weights.num_bits), _group(weights.group_size)
    outputs = ALL if weights.strategy == "tensor" else 1
    if kind == ("float", 4) and group == 16:
        return _COMPRESSED_NVFP4
    if kind == ("float", 4) and group == 32:
        return forms.mxfp4("weight_packed")
    if kind == ("float", 8) and weights.strategy == "block":
        return forms.fp8(*weights.block_structure)
    if kind == ("float", 8) and group in (32, ALL):
        return forms.mxfp8() if group == 32 else forms.fp8(outputs, ALL)
    is_packed = scheme["format"] == "pack-quantized"
    if is_packed and outputs == 1 and (kind == ("int", 4) or (kind == ("int", 8) and weights.symmetric)):
        return forms.packed_integers(weights.num_bits, group, has_zeros=not weights.symmetric)
    # Narrower codes take a byte each in this format too.
    if scheme["format"] == "int-quantized" and weights.type == "int" and weights.symmetric:
        return forms.int8(outputs, group)
    symmetry = "symmetric" if weights.symmetric else "asymmetric"
    raise Unsupported(f"it is {scheme['format']}, in {symmetry} {weights.type}{weights.num_bits} by {weights.strategy}")


def _modelopt(config: Any, layer: Any, prefix: str) -> Form | None:
    if config.is_layer_excluded(prefix):
        return None
    # Beside MXFP8, such experts have the names that compressed-tensors gives them.
    is_mxfp8 = config.get_name() == "modelopt_mxfp8"
    if is_mxfp8 and isinstance(layer, RoutedExperts) and getattr(config, "moe_quant_algo", None) == "NVFP4":
        return _COMPRESSED_NVFP4
    if config.get_name() == "modelopt_mixed":
        algorithm = config._resolve_quant_algo(prefix)
    else:
        # Older exports do not list these among the excluded.
        is_of_images = any(it in prefix for it in ("vision_tower", "vision_model", "vit_large_projector"))
        algorithm = None if is_of_images else config.quant_method
    if algorithm is not None and algorithm not in _MODELOPT:
        raise Unsupported(f"it is ModelOpt's {algorithm}")
    return _MODELOPT.get(algorithm)


_COMPRESSED_NVFP4 = forms.nvfp4("weight_packed", "weight_global_scale", "global_divisor")
_MODELOPT = {
    "FP8": forms.fp8(ALL, ALL),
    "FP8_PER_CHANNEL_PER_TOKEN": forms.fp8(1, ALL),
    "MXFP8": forms.mxfp8(),
    "NVFP4": forms.nvfp4("weight", "weight_scale_2", "global_scale"),
    "W4A16_NVFP4": forms.nvfp4("weight", "weight_scale_2", "global_scale"),
}
_READERS: dict[str, Callable[[Any, Any, str], Form | None]] = {
    "auto_awq": _awq,
    "auto_gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gpt_oss_mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "modelopt_mixed": _modelopt,
    "modelopt_mxfp8": _modelopt,
    "mxfp4": _mxfp4,
}
