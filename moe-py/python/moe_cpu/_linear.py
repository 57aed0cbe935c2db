"""A dense layer, packed once from tensors."""

import dataclasses
from typing import Any

from . import _native
from ._arrays import Tensor
from ._calls import LinearCall
from ._loaded import Loaded
from ._options import Options
from ._projection import Projection, matrix
from ._spec import count


class Linear(Loaded):
    """``x @ weight.T + bias``, in any format. The weights are copied; later changes to them are not seen.

    Args:
        weight: A tensor of floats or a `Projection`, of [out_features, in_features]. The awq-gemm and gptq packings
            have a layout of their own.
        bias: [out_features] floats. A `Projection` may hold it instead.

    The other keywords are the fields of `Options`.
    """

    in_features: int
    out_features: int

    def __init__(
        self,
        weight: Projection | Tensor,
        bias: Tensor | None = None,
        *,
        in_features: int,
        out_features: int,
        **options: Any,
    ) -> None:
        projection = weight if isinstance(weight, Projection) else Projection(weight)
        if bias is not None:
            if projection.bias is not None:
                raise TypeError("bias: expected it here or in the Projection, found both")
            projection = dataclasses.replace(projection, bias=bias)
        self.in_features = count("in_features", in_features)
        self.out_features = count("out_features", out_features)
        self._native = _native.Linear(
            matrix("weight", projection, inputs_first=False),
            self.in_features,
            self.out_features,
            Options(**options).resolve(),
        )
        self._describe(self._native)
        self._call = LinearCall(self._native)

    def __call__(self, x: Tensor, *, output: Tensor | None = None) -> Tensor:
        """Return [..., out_features] in the type of `x`.

        Args:
            x: [..., in_features] in float32, bfloat16 or float16.
            output: A contiguous tensor to fill and return, of any of the three types.
        """
        return self._call.linear(x, output)
