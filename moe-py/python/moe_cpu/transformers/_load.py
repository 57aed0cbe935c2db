"""Loads a model with its experts held once."""

from typing import Any, Literal

import torch
from transformers import GenerationConfig
from transformers.utils.logging import tqdm

from .._checkpoints import Source
from .._options import PathLike, options, threads_beside_gpu
from ._config import is_wrapped_kimi, outline_of
from ._dense import DensePlan
from ._names import Names
from ._offload import Offload
from ._plan import locate, placeholders, replace, steps_for
from ._state import Tensors

# The keywords of `from_pretrained` that say where the files come from.
_HUB_KEYWORDS = ("revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder")
# What Kimi-K2.5 puts before the names of its language model's tensors.
_TEXT = "language_model."
_NO_GGUF = "`load` does not build whole models from GGUF; `Layer.from_pretrained` loads their MoE layers"


def load(
    model: PathLike,
    *,
    dtype: torch.dtype = torch.bfloat16,
    device: str | torch.device = "cpu",
    gpu_experts_gib: float = 0,
    gpu_prompt_tokens: int | None = None,
    quantize: str | None = None,
    dense: Literal["auto", "moe_cpu", "torch"] = "auto",
    quantize_dense: str | None = None,
    threads: int | None = None,
    precision: str = "accurate",
    isa: str = "auto",
    parts: int | None = None,
    pin_threads: bool = False,
    scratch_budget_mib: int | None = None,
    cache: PathLike | None = None,
    **keywords: Any,
) -> Any:
    """Return the causal language model of a folder or hub id, with its experts and dense layers packed and held once.

    Quantized weights stay quantized. A packed layer's `weight` reads as `dtype`, and all other weights become that. A
    type without a causal class gets the class that it was saved as.

    Args:
        device: With "cuda", all but the routed experts goes to that GPU, as `dtype`.
        gpu_experts_gib: Memory of that GPU for experts, which are held there as `dtype`, evenly over the layers.
        gpu_prompt_tokens: The count of tokens from which the other experts' weights are sent to the GPU, rather than
            run on the CPU. 0 is never. By default the first long prompts time both.
        quantize: "int8" or "int4", to shrink float, FP8 or FP4 routed experts.
        dense: Who runs the dense layers. With "torch", quantized ones are expanded to `dtype`. With "auto" those are
            ours, and so are float ones, except on a CPU where PyTorch has wide instructions for `dtype`.
        quantize_dense: "int8" or "int4", to shrink float dense layers. Routers and embeddings stay floats.

    The other options are those of `Layer.from_pretrained`; further keywords mean what they do in transformers'
    `from_pretrained`. A model's own code is never run, whatever `trust_remote_code` says.
    """
    offload, device = None, torch.device(device)
    if device.type == "cuda":
        if dense == "moe_cpu" or quantize_dense or "device_map" in keywords:
            raise ValueError(f'device: {device} takes the dense layers, so no device_map, quantize_dense or "moe_cpu"')
        # transformers would choose the hub's kernels while the model is still on the CPU.
        if keywords.get("use_kernels") or keywords.get("kernel_config"):
            raise ValueError(f"use_kernels: with {device}, call the loaded model's set_use_kernels instead")
        keywords["use_kernels"] = False
        offload = Offload(device, dtype, gpu_experts_gib, gpu_prompt_tokens)
        dense = "torch" if dense == "auto" else dense
        threads = threads_beside_gpu() if threads is None else threads
    elif device.type != "cpu":
        raise ValueError(f"device: expected cpu or cuda, found {device}")
    elif gpu_experts_gib or gpu_prompt_tokens is not None:
        raise ValueError('gpu_experts_gib and gpu_prompt_tokens need device="cuda"')
    chosen = options(threads, precision, isa, parts, cache, quantize, pin_threads, scratch_budget_mib).quiet()
    dense_plan = DensePlan(dense, quantize_dense, isa, chosen)
    keywords.pop("trust_remote_code", None)
    source = Source(model, **{key: it for key in _HUB_KEYWORDS if (it := keywords.pop(key, None)) is not None})
    if source.names_gguf:
        raise NotImplementedError(f"{model}: {_NO_GGUF}")
    # The config comes first, so that a model which cannot be built is refused before its shards are fetched.
    folder = source.folder
    outline = outline_of(folder, dtype)
    steps = steps_for(outline)

    checkpoint = source.open(None)
    if checkpoint.is_gguf:
        raise NotImplementedError(f"{model}: {_NO_GGUF}")
    wrapper = _TEXT if is_wrapped_kimi(folder) else ""
    names = Names(outline, keywords.get("key_mapping"), wrapper)
    tensors = [name for name in checkpoint.tensors() if name.startswith(wrapper)]
    ours = locate(steps, outline, names, tensors)
    files, others = Tensors(checkpoint), [name for name in tensors if name not in ours]
    packed = dense_plan.locate(outline, [step.name for step in steps], files, others, names)
    state = files.as_floats(others, packed, names, dtype) | dense_plan.placeholders(outline)
    state = {key.removeprefix(wrapper): it for key, it in state.items()} | placeholders(steps, outline)
    wants_report = keywords.pop("output_loading_info", False)
    result, report = type(outline).from_pretrained(
        None, config=outline.config, state_dict=state, dtype=dtype, output_loading_info=True, **keywords
    )
    del state, files
    # transformers would only warn, and fill them at random.
    if missing := sorted(key for key in report["missing_keys"] for it in steps if key.startswith(f"{it.name}.")):
        raise ValueError(f"{folder}: the tensors for {missing[0]} are missing")
    if source.has("generation_config.json"):
        result.generation_config = GenerationConfig.from_pretrained(folder)

    result.requires_grad_(False).eval()
    dense_plan.replace(result, checkpoint)
    if offload:
        offload.move_all_but(result, [step.name for step in steps])
    for step in tqdm(sorted(steps, key=lambda step: step.twin is not None), desc="Packing experts"):
        replace(step, result, checkpoint, chosen)
        if offload:
            offload.connect(result, step.name)
    if offload:
        offload.finish(result)
    return (result.eval(), report) if wants_report else result.eval()
