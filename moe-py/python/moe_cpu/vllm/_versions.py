"""Refuses a vLLM in which something that the plug-in replaces or implements has changed."""

import inspect
import pkgutil

import vllm
from vllm.logger import init_logger

TESTED = "0.32.0"
logger = init_logger("vllm.moe_cpu")

_LAYERS = "vllm.model_executor.layers"
_METHOD = f"{_LAYERS}.fused_moe.fused_moe_method_base:FusedMoEMethodBase"
# Each function with its parameters.
HOOKS = {
    "vllm.platforms.cpu:CpuPlatform.check_and_update_config": "vllm_config",
    "vllm.model_executor.model_loader.base_loader:process_weights_after_loading": "model model_config target_device",
    "vllm.model_executor.model_loader.utils:maybe_retie_word_embeddings": "model model_config",
    f"{_LAYERS}.linear:resolve_quant_method": "quant_config layer prefix",
    f"{_LAYERS}.vocab_parallel_embedding:resolve_quant_method": "quant_config layer prefix",
    f"{_LAYERS}.linear:LinearMethodBase.apply": "self layer x bias",
    f"{_LAYERS}.linear:LinearMethodBase.create_weights": (
        "self layer input_size_per_partition output_partition_sizes input_size output_size params_dtype "
        "extra_weight_attrs"
    ),
    f"{_LAYERS}.fused_moe.routed_experts:RoutedExperts._get_quant_method": "self prefix quant_config moe_config",
    f"{_METHOD}.apply": "self layer x topk_weights topk_ids shared_experts shared_experts_input",
    f"{_METHOD}.create_weights": (
        "self layer num_experts hidden_size intermediate_size_per_partition params_dtype extra_weight_attrs"
    ),
    f"{_METHOD}.maybe_roundup_sizes": "self hidden_size intermediate_size_per_partition act_dtype moe_parallel_config",
}


def check() -> None:
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        raise RuntimeError(
            f"MOE_VLLM=1: expected vLLM's build for CPUs, found one for {current_platform.device_name!r}"
        )
    for name, expected in HOOKS.items():
        try:
            found = " ".join(inspect.signature(pkgutil.resolve_name(name)).parameters)
        except (AttributeError, ImportError) as error:
            found = f"nothing: {error}"
        if found != expected:
            raise RuntimeError(
                f"MOE_VLLM=1: the plug-in was tested on vLLM {TESTED}, and cannot work with {vllm.__version__}. "
                f"{name}: expected ({expected}), found ({found})"
            )
    if vllm.__version__.partition("+")[0] != TESTED:
        logger.warning("moe_cpu was tested on vLLM %s, not %s, whose hooks look the same", TESTED, vllm.__version__)
