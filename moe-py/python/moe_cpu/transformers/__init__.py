"""Runs the experts and dense layers of transformers' models on moe_cpu.

Importing this registers ``experts_implementation="moe_cpu"``, which packs a second copy of each layer's experts on its
first call. `load` holds them only once, and keeps quantized experts quantized.
"""

from transformers.integrations.moe import ExpertsInterface

from ._forward import forward
from ._load import load

__all__ = ["load"]

ExpertsInterface.register("moe_cpu", forward)
