"""The model that a config describes, built from transformers' own code alone."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from .._hub import INDEX, SINGLE


def _stated(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{folder / 'config.json'}: no such file")
    stated: dict[str, Any] = PreTrainedConfig.get_config_dict(folder)[0]
    return stated


def is_wrapped_kimi(folder: Path) -> bool:
    """Whether the language model is one part of Kimi-K2.5, which transformers has no causal class for."""
    return _stated(folder).get("model_type") == "kimi_k25"


def config_of(folder: Path, given: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config, as if nothing were quantized, and the keywords that it has no key for.

    `given` is the caller's own config, or its folder, file or hub id, or None.
    """
    stated = _stated(folder)
    kind = stated.get("model_type")
    if isinstance(given, PreTrainedConfig):
        config, unused = copy.deepcopy(given), keywords
    elif given is None and kind in ("kimi_k2", "kimi_k25"):
        # Kimi's own code is that of DeepSeek-V3.
        text = stated["text_config"] if kind == "kimi_k25" else stated
        kept = {key: it for key, it in text.items() if key not in ("model_type", "auto_map", "architectures")}
        config, unused = CONFIG_MAPPING["deepseek_v3"].from_dict(kept, return_unused_kwargs=True, **keywords)
    elif given is not None or kind in CONFIG_MAPPING:
        keywords = keywords | {"trust_remote_code": False, "return_unused_kwargs": True}
        config, unused = AutoConfig.from_pretrained(given or folder, **keywords)
    else:
        raise ValueError(f"{folder / 'config.json'}: model_type: expected one that transformers has, found {kind}")
    if (weights := getattr(config, "transformers_weights", None)) not in (None, SINGLE, INDEX):
        raise NotImplementedError(f"transformers_weights: `load` reads only the model's usual files, not {weights}")
    for scope in (config, config.get_text_config()):
        vars(scope).pop("quantization_config", None)
    return config, {key: it for key, it in unused.items() if key in keywords and key != "trust_remote_code"}


def outline_of(config: Any, dtype: torch.dtype) -> Any:
    """The model without weights."""
    config = copy.deepcopy(config)
    with torch.device("meta"):
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
        return _class_of(config)._from_config(config, dtype=dtype)


def _class_of(config: Any) -> Any:
    """For a type without a causal class: the class that was saved, or else the one that generates text."""
    for name in config.architectures or []:
        if getattr(getattr(transformers, name, None), "config_class", None) is type(config):
            return getattr(transformers, name)
    for kind in ("FOR_IMAGE_TEXT_TO_TEXT_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", ""):
        if type(config) in (classes := getattr(transformers, f"MODEL_{kind}MAPPING")):
            return classes[type(config)]
    raise ValueError(f"architectures: expected a class for {config.model_type}, found {config.architectures}")
