"""How a layer is called from a graph of `torch.compile`. PyTorch is imported only if it already has been."""

import secrets
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary, finalize

import numpy as np

from ._arrays import Tensor

CALLEES: "WeakValueDictionary[int, Callee]" = WeakValueDictionary()
# By operator and number, native functions of the inputs. Each gives a result of the first input's type, or None.
SHORTCUTS: dict[str, dict[int, Callable[..., Tensor | None]]] = defaultdict(dict)


class Callee:
    """What an operator calls. It has a method of the operator's name, which takes the inputs and fills `output`."""

    def __init__(self) -> None:
        # A graph that another process has exported must never find a layer of this one under its number.
        number = secrets.randbits(62)
        CALLEES[number] = self
        # As a tensor, the number is an input of a graph and no part of it. So a graph that was compiled for another
        # layer, or cached by another process, still calls the right one.
        torch = sys.modules.get("torch")
        self.number: Tensor = np.array(number) if torch is None else torch.tensor(number, device="cpu")

    def _offer_shortcut(self, operator: str, function: Callable[..., Tensor | None]) -> None:
        SHORTCUTS[operator][int(self.number)] = function
        self._withdraw_shortcut = finalize(self, SHORTCUTS[operator].pop, int(self.number))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Callee":
        """Packed weights never change, so a copy can be the same object."""
        return self


def callee(number: Tensor) -> Any:
    if (found := CALLEES.get(int(number))) is None:
        raise RuntimeError(
            "this graph calls a layer of moe_cpu that has been dropped, or is another process's. Packed weights are "
            "not part of an exported graph, so load the model here and trace it again"
        )
    return found


def is_tracing() -> bool:
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    # PyTorch cannot say before 2.3.
    return compiler is not None and hasattr(compiler, "is_compiling") and bool(compiler.is_compiling())


def trace(
    operator: str,
    number: Tensor,
    inputs: list[Tensor | None],
    width: int,
    output: Tensor | None = None,
    dtype: Any = None,
) -> Tensor:
    """Put a call in the graph. Its result has rows of `width`, and by default the type of the first input."""
    from ._operators import torch

    call = getattr(torch.ops.moe_cpu, operator)
    if output is None:
        return call(torch.as_tensor(number), *inputs, width, dtype)
    return copy_result(call(torch.as_tensor(number), *inputs, width, output.dtype), output)


def copy_result(result: Tensor, output: Tensor) -> Tensor:
    """Fill a caller's `output`, which may have its tokens in one dimension."""
    flat = result.reshape(-1, result.shape[-1])
    if output.shape != result.shape and output.shape != flat.shape:
        raise ValueError(f"output: expected shape {list(result.shape)}, found {list(output.shape)}")
    return output.copy_(result.view(output.shape))
