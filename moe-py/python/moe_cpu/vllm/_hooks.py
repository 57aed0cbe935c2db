"""Puts our methods where vLLM chooses its own.

`PluggableLayer.register_oot` matches exact class names, so a model's own subclass of a layer would stay stock without
a word. The functions that all those classes call are wrapped instead. `_versions` lists and checks them.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from vllm.model_executor.layers import linear, vocab_parallel_embedding
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import base_loader
from vllm.model_executor.model_loader.utils import maybe_retie_word_embeddings
from vllm.platforms.cpu import CpuPlatform

from .._native import VERSION
from . import _refusals
from ._experts import PackedExpertsMethod
from ._linear import PackedMethod, QuantizedMethod, take_floats
from ._quantizers import Unsupported, form_of
from ._settings import Settings
from ._versions import logger


@functools.cache
def install(settings: Settings) -> None:
    """vLLM may load its plug-ins twice in a process, and the second call does nothing."""

    def wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
        """The hook gets the settings and vLLM's own function before that function's arguments."""
        found = inspect.getattr_static(owner, name)
        stock = found.__func__ if isinstance(found, classmethod) else found

        @functools.wraps(stock)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            return hook(settings, stock, *arguments, **keywords)

        setattr(owner, name, classmethod(wrapper) if isinstance(found, classmethod) else wrapper)

    wrap(CpuPlatform, "check_and_update_config", _configure)
    wrap(RoutedExperts, "_get_quant_method", _method_of_experts)
    wrap(linear, "resolve_quant_method", _method_of_dense)
    wrap(vocab_parallel_embedding, "resolve_quant_method", _method_of_dense)
    wrap(base_loader, "process_weights_after_loading", _finish_loading)


def _configure(settings: Settings, stock: Any, platform: Any, vllm_config: Any) -> None:
    _refusals.check_config(vllm_config)
    # This enters the key of vLLM's cache of compiled graphs, which would otherwise serve stock's graph.
    vllm_config.additional_config = vllm_config.additional_config | {
        "moe_cpu": dataclasses.asdict(settings) | {"version": VERSION}
    }
    stock(platform, vllm_config)


def _method_of_experts(
    settings: Settings, stock: Any, layer: Any, prefix: str, quant_config: Any, moe_config: Any
) -> Any:
    try:
        return PackedExpertsMethod(layer, form_of(quant_config, layer, prefix), settings)
    except Unsupported as reason:
        # It is said now, since vLLM may have no kernel either.
        logger.warning("moe_cpu leaves the MoE layer %s to vLLM: %s", prefix, reason)
    return stock(layer, prefix, quant_config, moe_config)


def _method_of_dense(settings: Settings, stock: Any, quant_config: Any, layer: Any, prefix: str) -> Any:
    is_head = isinstance(layer, vocab_parallel_embedding.ParallelLMHead)
    if settings.dense is not False and (is_head or isinstance(layer, linear.LinearBase)):
        try:
            if form := form_of(quant_config, layer, prefix):
                return QuantizedMethod(prefix, form, settings)
            return None if is_head else linear.UnquantizedLinearMethod()
        except Unsupported as reason:
            logger.warning_once("moe_cpu leaves a dense layer to vLLM, and any like it: %s", str(reason))
    return stock(quant_config, layer, prefix)


def _finish_loading(settings: Settings, stock: Any, model: Any, model_config: Any, target_device: Any) -> None:
    _refusals.guard_worker()
    if settings.dense is not False:
        # vLLM would repack the floats or drop them, so ours are taken first, and its tying must come before that.
        maybe_retie_word_embeddings(model, model_config)
        take_floats(model, settings)
    stock(model, model_config, target_device)
    _report(model, model_config, settings)


def _report(model: Any, model_config: Any, settings: Settings) -> None:
    experts = {name: it.quant_method for name, it in model.named_modules() if isinstance(it, RoutedExperts)}
    ours = [method for method in experts.values() if isinstance(method, PackedExpertsMethod)]
    kinds = linear.LinearBase | vocab_parallel_embedding.ParallelLMHead
    dense = [it.quant_method for it in model.modules() if isinstance(it, kinds)]
    packed = [method for method in dense if isinstance(method, PackedMethod)]
    matrices = {*ours, *(matrix for method in packed for matrix in method.matrices)}
    formats = ", ".join(sorted({method.form.name for method in ours})) or "none"
    taken = f"{len(ours)} of {len(experts)} MoE layers ({formats})"
    # It is the default on some CPUs to take none, and no failure.
    if packed:
        taken += f" and {len(packed)} of {len(dense)} dense layers"
    mebibytes, isa = sum(it.nbytes for it in matrices) / 2**20, next((it.isa for it in matrices), "nothing")
    logger.info("moe_cpu took %s: %.1f MiB on %s, %s", taken, mebibytes, isa, settings.precision)
    if stock := [name for name, method in experts.items() if method not in ours]:
        logger.warning("These MoE layers stay stock: %s", ", ".join(stock))
    if model_config.is_moe and not experts:
        logger.warning("All MoE layers of %s stay stock: it has no RoutedExperts on this rank", type(model).__name__)
