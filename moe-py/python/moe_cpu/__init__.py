"""Fast Mixture-of-Experts layers of open LLMs on CPUs.

Tensors are NumPy arrays, PyTorch tensors, or anything else with ``__dlpack__``. Results are PyTorch tensors for
PyTorch inputs, and otherwise NumPy arrays. The submodules ``transformers``, ``distributed`` and ``kt`` need PyTorch,
and ``llama_cpp`` needs llama-cpp-python.
"""

from ._experts import Experts
from ._fused import fused_moe
from ._layer import Layer
from ._linear import Linear
from ._native import VERSION as __version__
from ._options import Options
from ._projection import Projection
from ._topk import grouped_topk

__all__ = ["Experts", "Layer", "Linear", "Options", "Projection", "__version__", "fused_moe", "grouped_topk"]
