"""Float experts that run on the caller's own tensors, which may change in any way between calls."""

from collections.abc import Sequence

import numpy as np

from . import _native
from ._arrays import Tensor, borrow, dense, empty, is_torch, optional, refuse_gradient
from ._options import Options
from ._spec import Spec


class InPlaceCall:
    """All that a layer computes, apart from its weights."""

    def __init__(self, order: str, inputs_first: bool, spec: Spec, names: Sequence[str], lenient: bool = False) -> None:
        """`names` are those of the four tensors, for errors. With `lenient`, an id that is out of range is skipped."""
        self._native, self._names = (
            _native.InPlace(order, inputs_first, spec, lenient, Options().resolve().quiet()),
            names,
        )

    def __call__(
        self, tensors: Sequence[Tensor], states: Tensor, ids: Tensor, weights: Tensor, output: Tensor | None = None
    ) -> Tensor:
        """`tensors` are gate with up, and down; then a bias for each, or None."""
        if output is None and (result := self._native.call(states, ids, weights, tensors)) is not None:
            return result
        refuse_gradient("hidden_states", states)
        refuse_gradient("topk_weights", weights)
        refuse_gradient("output", output)
        batch = dense("hidden_states", states), dense("topk_ids", ids), dense("topk_weights", weights)
        stacks = [_with_rows_or_columns(name, it) for name, it in zip(self._names[:2], tensors, strict=False)]
        biases = [optional(name, it) for name, it in zip(self._names[2:], tensors[2:], strict=True)]
        if output is None:
            output = empty(states, batch[0].shape)
        self._native.forward(batch, stacks, biases, borrow("output", output))
        return output


def _with_rows_or_columns(name: str, stack: Tensor) -> _native.Array:
    """The kernels read whole rows or whole columns. A tensor that has gaps in both is copied for the call."""
    if is_torch(stack) and 1 not in stack.stride()[-2:]:
        return dense(name, stack)
    if isinstance(stack, np.ndarray) and (stack.itemsize not in stack.strides[-2:] or min(stack.strides) < 0):
        return dense(name, stack)
    return borrow(name, stack)
