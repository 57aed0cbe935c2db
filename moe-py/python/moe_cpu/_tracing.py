"""How a layer is called from a graph of `torch.compile`. PyTorch is imported only if it already has been."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from ._arrays import Tensor

_numbers = itertools.count()
CALLEES: "WeakValueDictionary[int, Callee]" = WeakValueDictionary()


class Callee:
    """What an operator calls. It has a method of the operator's name, which takes the inputs and fills `output`."""

    def __init__(self) -> None:
        number = next(_numbers)
        CALLEES[number] = self
        # As a tensor, the number is an input of a graph and no part of it. So a graph that was compiled for another
        # layer, or cached by another process, still calls the right one.
        torch = sys.modules.get("torch")
        self.number: Tensor = np.array(number) if torch is None else torch.tensor(number, device="cpu")

    def __deepcopy__(self, memo: dict[int, Any]) -> "Callee":
        """Packed weights never change, so a copy can be the same object."""
        return self


def is_tracing() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].compiler.is_compiling()


def is_eager_torch() -> bool:
    """Whether PyTorch is there, and is running this code rather than reading it."""
    return "torch" in sys.modules and not sys.modules["torch"].compiler.is_dynamo_compiling()


def trace(
    operator: str,
    number: Tensor,
    inputs: list[Tensor | None],
    shape: Sequence[int],
    dtype: Any,
    output: Tensor | None = None,
) -> Tensor:
    """Put a call in the graph. Its result has this shape and type, unless there is an `output` to fill."""
    from ._operators import torch

    call = getattr(torch.ops.moe_cpu, operator)
    if output is None:
        return call(torch.as_tensor(number), inputs, shape, dtype)
    return output.copy_(call(torch.as_tensor(number), inputs, output.shape, output.dtype))
