"""A stand-in for kt-kernel's inference interface. ``docs/hybrid.md`` lists the differences."""

import os
import sys
from pathlib import Path

import torch

from ._wrapper import KTMoEWrapper

__all__ = ["KTMoEWrapper", "generate_gpu_experts_masks", "install"]


def generate_gpu_experts_masks(activation_freq: torch.Tensor, num_gpu_experts: int) -> torch.Tensor:
    """Return a CPU mask [layers, experts] of the most used experts across all layers. The count is clamped."""
    if activation_freq.ndim != 2:
        raise ValueError(f"activation_freq: expected shape [layers, experts], found {list(activation_freq.shape)}")
    order = activation_freq.cpu().flatten().argsort(descending=True, stable=True)
    return (order.argsort() < num_gpu_experts).reshape(activation_freq.shape)


def install() -> None:
    """Make ``import kt_kernel`` give this interface, here and in every process that this one starts from now on."""
    if getattr(sys.modules.get("kt_kernel"), "KTMoEWrapper", KTMoEWrapper) is not KTMoEWrapper:
        raise RuntimeError("kt_kernel has already been imported; call moe_cpu.kt.install() before importing SGLang")
    shim = str(Path(__file__).parent.parent / "_shim")
    others = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path not in ("", shim)]
    os.environ["PYTHONPATH"] = os.pathsep.join([shim, *others])
    sys.path[:] = [shim, *(path for path in sys.path if path != shim)]
