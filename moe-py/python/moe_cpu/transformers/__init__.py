"""Runs the experts and dense layers of transformers' models on moe_cpu.

Importing this registers ``experts_implementation="moe_cpu"``, which runs float experts on the model's own tensors.
`load` packs them instead, and keeps quantized experts quantized.
"""

from transformers.integrations.moe import ExpertsInterface

from . import _methods
from ._forward import forward
from ._load import load

__all__ = ["load"]

ExpertsInterface.register("moe_cpu", forward)
_methods.install()
