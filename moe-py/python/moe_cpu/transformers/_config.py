"""The model that a config describes, built from transformers' own code alone."""

from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedConfig


def _stated(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{folder / 'config.json'}: no such file")
    stated: dict[str, Any] = PreTrainedConfig.get_config_dict(folder)[0]
    return stated


def is_wrapped_kimi(folder: Path) -> bool:
    """Whether the language model is one part of Kimi-K2.5, which transformers has no causal class for."""
    return _stated(folder).get("model_type") == "kimi_k25"


def outline_of(folder: Path, dtype: torch.dtype) -> Any:
    """The causal language model without weights, and as if nothing were quantized."""
    stated = _stated(folder)
    kind = stated.get("model_type")
    if kind in ("kimi_k2", "kimi_k25"):
        # Kimi's own code is that of DeepSeek-V3.
        text = stated["text_config"] if kind == "kimi_k25" else stated
        own = ("model_type", "auto_map", "architectures")
        config = AutoConfig.for_model("deepseek_v3", **{key: it for key, it in text.items() if key not in own})
    elif kind in CONFIG_MAPPING:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    else:
        raise ValueError(f"{folder / 'config.json'}: model_type: expected one that transformers has, found {kind}")
    for scope in (config, config.get_text_config()):
        vars(scope).pop("quantization_config", None)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
