"""What needs the experts' plain weights, which are gone once they are packed."""

from typing import Any, NoReturn

_WHY = "it needs plain weights, and moe_cpu holds only packed ones"


def _refuse(feature: str, advice: str = "") -> NoReturn:
    raise ValueError(f"MOE_VLLM=1 cannot work with {feature}: {_WHY}. {advice}Unset MOE_VLLM to use vLLM's kernels")


def check_config(config: Any) -> None:
    if config.parallel_config.enable_eplb:
        _refuse("load balancing (--enable-eplb)")
    if config.weight_transfer_config is not None:
        _refuse("reloading weights (--weight-transfer-config)")
    if config.lora_config is not None and config.model_config is not None and config.model_config.is_moe:
        targets = config.lora_config.target_modules
        if targets is None or any("experts" in it.split(".") for it in targets):
            _refuse("LoRA on experts", "For adapters of other layers, name just those in --lora-target-modules. ")


def guard_worker() -> None:
    """These are asked of a running worker, with no setting to announce them."""
    from vllm.v1.worker.cpu_worker import CPUWorker

    for method in ("reload_weights", "save_sharded_state", "save_tensorized_model"):
        setattr(CPUWorker, method, lambda *_, feature=method, **__: _refuse(feature))
