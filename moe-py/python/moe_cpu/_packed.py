"""Packed weights that a host may also read as floats, or change. It needs PyTorch."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F

from ._tracing import Callee


class Packed(Callee):
    """What a `PackedWeight` stands for. Its values are a matrix, whose rows are along the last of its `shape`."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_changed = False
    """Whether its floats may have been written to, so that they alone are right."""
    _floats: torch.Tensor | None = None

    def floats(self) -> torch.Tensor:
        """All of its rows, to be read."""
        raise NotImplementedError

    def floats_around(self, elements: range) -> tuple[torch.Tensor, int]:
        """Some rows that have these of its elements, and the place of their first element among all."""
        return self.floats(), 0

    def copy(self, dtype: torch.dtype) -> "Packed":
        """The same packed weights, as values of `dtype`. What is written to either does not reach the other."""
        raise NotImplementedError

    def held_bytes(self) -> dict[int, int]:
        """The size of each piece of memory that it keeps, by an id that is the same for all who share that."""
        return {} if self._floats is None else {id(self._floats): self._floats.nbytes}

    def hand_over(self, cause: str | None) -> None:
        """Make the floats the weights from now on. If the user has a `cause` for that, warn of it."""
        if self.is_changed:
            return
        if cause:
            warnings.warn(
                f"{self.name} {cause}, so it is held as floats from now on, which takes more memory and time. "
                "To keep it packed, work on a clone",
                RuntimeWarning,
                stacklevel=4,
            )
        self._floats, self.is_changed = self.floats(), True

    def plus_product(self, *arguments: Any, **keywords: Any) -> Any:
        """What `torch.baddbmm` gives for the whole weight and these arguments, if that needs no floats."""
        return NotImplemented

    # These two are the operators that a compiled graph calls.

    def linear(self, x: torch.Tensor, output: torch.Tensor | None = None) -> torch.Tensor:
        result = F.linear(x, self.floats().to(x.dtype))
        return result if output is None else output.copy_(result)

    def rows(self, ids: torch.Tensor, output: torch.Tensor | None = None) -> torch.Tensor:
        result = F.embedding(ids, self.floats())
        return result if output is None else output.copy_(result)


def new_floats(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    # One that is made in inference mode could not be written outside it.
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=dtype, device="cpu")
