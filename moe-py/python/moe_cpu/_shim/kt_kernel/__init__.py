"""What ``import kt_kernel`` finds once `moe_cpu.kt.install` has put this folder on the path."""

from moe_cpu.kt import KTMoEWrapper, generate_gpu_experts_masks

__all__ = ["KTMoEWrapper", "generate_gpu_experts_masks"]
