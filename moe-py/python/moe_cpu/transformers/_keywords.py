"""The keywords of `from_pretrained` that `load` has to act on itself, or cannot follow."""

from typing import Any

import torch

# These say where the files come from.
_OF_THE_HUB = ("revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder")
_ONE_PROCESS = "`load` builds a whole model in one process; `moe_cpu.distributed` spreads experts over several"
_REFUSED = {
    "quantization_config": "`load` reads a checkpoint's own, and quantizes with `quantize` and `quantize_dense`",
    "gguf_file": "`load` does not build whole models from GGUF; `Layer.from_pretrained` loads their MoE layers",
    "variant": "`load` reads only the model's usual files",
    "state_dict": "`load` reads the weights from the model's files",
    "fusion_config": "`load` cannot tell which of the fused modules its weights belong to",
    "proxies": "set HTTPS_PROXY instead",
    "distributed_config": _ONE_PROCESS,
    "device_mesh": _ONE_PROCESS,
    "tp_plan": _ONE_PROCESS,
    "tp_size": _ONE_PROCESS,
}
NO_GGUF = _REFUSED["gguf_file"]


def refuse_unsupported(keywords: dict[str, Any]) -> None:
    for key, why in _REFUSED.items():
        if keywords.pop(key, None) is not None:
            raise NotImplementedError(f"{key}: {why}")
    if keywords.get("use_safetensors") is False:
        raise NotImplementedError("use_safetensors: `load` reads nothing but safetensors")


def take_hub_options(keywords: dict[str, Any]) -> dict[str, Any]:
    return {key: it for key in _OF_THE_HUB if (it := keywords.pop(key, None)) is not None}


def named_dtype(dtype: Any) -> torch.dtype | None:
    """The type that `from_pretrained` would take this for. None stands for the model's own."""
    if isinstance(dtype, dict):
        dtype = dtype.get("", torch.get_default_dtype())
    if dtype is None or dtype == "auto":
        return None
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype) or not found.is_floating_point:
        raise ValueError(f'dtype: expected "auto" or a type of floats, found {dtype!r}')
    return found
