"""Hides the real package's training half, which SGLang imports for ``--kt-expert-lora-path``."""

raise NotImplementedError("kt_kernel.sft: moe_cpu.kt does not support training or expert LoRA")
