"""Loads a model with its experts held once."""

import copy
import dataclasses
from typing import Any, Literal

import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file
from transformers import GenerationConfig
from transformers.utils.logging import tqdm

from .._checkpoints import Source
from .._options import Options, PathLike, threads_beside_gpu
from ._adapter import Adapter
from ._config import config_of, is_wrapped_kimi, outline_of
from ._dense import DensePlan
from ._keywords import NO_GGUF, named_dtype, refuse_unsupported, take_hub_options
from ._names import Names
from ._offload import Offload
from ._plan import locate, pack, placeholders, steps_for
from ._state import Tensors

# What Kimi-K2.5 puts before the names of its language model's tensors.
_TEXT = "language_model."
# Stands for a `dtype` that the caller has not given.
_UNSTATED: Any = object()


def load(
    model: PathLike,
    *,
    dtype: torch.dtype | str | None = _UNSTATED,
    device: str | torch.device = "cpu",
    gpu_experts_gib: float = 0,
    gpu_prompt_tokens: int | None = None,
    dense: Literal["auto", "moe_cpu", "torch"] = "auto",
    quantize_dense: str | None = None,
    **keywords: Any,
) -> Any:
    """Return the causal language model of a folder or hub id, with its experts and dense layers packed and held once.

    Quantized weights stay quantized. A packed layer's `weight` reads as `dtype`, and all other weights become that. A
    type without a causal class gets the class that it was saved as.

    Args:
        dtype: As in `from_pretrained`, but BF16 by default.
        device: With "cuda", all but the routed experts goes to that GPU, as `dtype`.
        gpu_experts_gib: Memory of that GPU for experts, which are held there as `dtype`, evenly over the layers.
        gpu_prompt_tokens: The count of tokens from which all other experts' weights are sent to the GPU. 0 is never.
            By default each long prompt's experts are divided between the GPU and the CPU, by their measured speeds.
        dense: Who runs the dense layers. With "torch", quantized ones are expanded to `dtype`. With "auto" those are
            ours, and so are float ones where our kernels are known to be faster.
        quantize_dense: "int8" or "int4", to shrink float dense layers. Routers and embeddings stay floats.

    It also takes the fields of `Options`, whose `quantize` is for the routed experts. Further keywords mean what they
    do in transformers' `from_pretrained`, or are refused by name.
    A model's own code is never run, whatever `trust_remote_code` says.
    """
    options = {it.name: keywords.pop(it.name) for it in dataclasses.fields(Options) if it.name in keywords}
    refuse_unsupported(keywords)
    older_name = keywords.pop("torch_dtype", _UNSTATED)
    dtype = older_name if dtype is _UNSTATED or (dtype is None and older_name is not _UNSTATED) else dtype
    dtype = torch.bfloat16 if dtype is _UNSTATED else named_dtype(dtype)
    device = torch.device(device)
    if gpu_experts_gib and Version(transformers.__version__).release < (5, 27):
        # With 5.17, single tokens come out wrong once the experts are divided between the GPU and the CPU.
        raise RuntimeError(f"gpu_experts_gib: expected transformers 5.27 or later, found {transformers.__version__}")
    if device.type == "cuda":
        if dense == "moe_cpu" or quantize_dense or "device_map" in keywords:
            raise ValueError(f'device: {device} takes the dense layers, so no device_map, quantize_dense or "moe_cpu"')
        # transformers would choose the hub's kernels while the model is still on the CPU.
        if keywords.get("use_kernels") or keywords.get("kernel_config"):
            raise ValueError(f"use_kernels: with {device}, call the loaded model's set_use_kernels instead")
        keywords["use_kernels"] = False
        dense = "torch" if dense == "auto" else dense
        if options.get("threads") is None:
            options["threads"] = threads_beside_gpu()
    elif device.type != "cpu":
        raise ValueError(f"device: expected cpu or cuda, found {device}")
    elif gpu_experts_gib or gpu_prompt_tokens is not None:
        raise ValueError('gpu_experts_gib and gpu_prompt_tokens need device="cuda"')
    chosen = Options(**options).resolve().quiet()
    dense_plan = DensePlan(dense, quantize_dense, options.get("isa", "auto"), chosen)
    keywords.pop("trust_remote_code", None)
    hub_options = take_hub_options(keywords)
    source = Source(model, **hub_options)
    if source.names_gguf:
        raise NotImplementedError(f"{model}: {NO_GGUF}")
    adapter = Adapter(model, source, hub_options, keywords)
    if adapter.base:
        # The revision and the subfolder are the adapter's.
        model, source = adapter.base, Source(adapter.base, **_without(hub_options, "revision", "subfolder"))
    # The config comes first, so that a model which cannot be built is refused before its shards are fetched.
    wants_report = keywords.pop("output_loading_info", False)
    generation_config, folder = keywords.pop("generation_config", None), source.folder
    config, keywords = config_of(folder, keywords.pop("config", None), keywords)
    dtype = dtype or config.dtype or Tensors(source.open(None)).float_type()
    offload = Offload(device, dtype, gpu_experts_gib, gpu_prompt_tokens) if device.type == "cuda" else None
    outline = outline_of(config, dtype)
    steps = steps_for(outline)

    checkpoint = source.open(None)
    if checkpoint.is_gguf:
        raise NotImplementedError(f"{model}: {NO_GGUF}")
    checkpoint.check_settings()
    wrapper = _TEXT if is_wrapped_kimi(folder) else ""
    names = Names(outline, keywords.get("key_mapping"), wrapper)
    tensors = [name for name in checkpoint.tensors() if name.startswith(wrapper)]
    ours = locate(steps, outline, names, tensors)
    files, others = Tensors(checkpoint), [name for name in tensors if name not in ours]
    packed = dense_plan.locate(outline, [step.name for step in steps], files, others, names)
    state = files.as_floats(others, packed, names, dtype) | dense_plan.placeholders(outline)
    state = {key.removeprefix(wrapper): it for key, it in state.items()} | placeholders(steps, outline)
    for file in filter(source.has, getattr(config, "extra_files", ())):
        state |= load_file(folder / file)
    result, report = type(outline).from_pretrained(
        None, config=outline.config, state_dict=state, dtype=dtype, output_loading_info=True, **keywords
    )
    del state, files
    # transformers would only warn, and fill them at random.
    if missing := sorted(key for key in report["missing_keys"] for it in steps if key.startswith(f"{it.name}.")):
        raise ValueError(f"{folder}: the tensors for {missing[0]} are missing")
    # Saving undoes just the conversions that loading has used, and ours has gone round those of the experts. Without
    # that record, it uses all of the model's own.
    result._weight_conversions = None
    # PEFT records this as an adapter's base.
    result.name_or_path = result.config.name_or_path = str(model)
    if generation_config is not None:
        result.generation_config = copy.deepcopy(generation_config)
    elif source.has("generation_config.json"):
        result.generation_config = GenerationConfig.from_pretrained(folder)

    result.requires_grad_(False).eval()
    dense_plan.replace(result, checkpoint)
    if offload:
        offload.move_all_but(result, outline, [step.name for step in steps])
    for step in tqdm(sorted(steps, key=lambda step: step.twin is not None), desc="Packing experts"):
        pack(step, result, checkpoint, chosen)
    if offload:
        offload.finish(result)
    adapter.apply(result)
    return (result, report) if wants_report else result


def _without(options: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: it for key, it in options.items() if key not in keys}
