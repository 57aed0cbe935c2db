"""Writes weights that were quantized at load in the layout that compressed-tensors calls `pack-quantized`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

# Our own reader takes no other groups.
_GROUP_MULTIPLE = 8


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int

    @classmethod
    def of(cls, scales: Sequence[Any], shapes: Sequence[Sequence[Sequence[int]]]) -> "Scheme | None":
        """One scheme for the matrices of some layers, which have these scales and shapes. None if there is none.

        The layout has no short group at the end of a row, so ours are cut to a size that divides every row.
        """
        if not scales or not all(of_layer and all(of_layer) for of_layer in scales):
            return None
        bits = {it[0] for of_layer in scales for it in of_layer}
        sizes = [it[1] for of_layer in scales for it in of_layer] + [it[1] for of_layer in shapes for it in of_layer]
        group_size = math.gcd(*sizes)
        return cls(bits.pop(), group_size) if len(bits) == 1 and group_size % _GROUP_MULTIPLE == 0 else None

    def group(self, targets: list[str]) -> dict[str, Any]:
        """Its entry in the config."""
        weights = {"num_bits": self.bits, "type": "int", "symmetric": True, "strategy": "group"}
        return {"targets": targets, "format": "pack-quantized", "weights": weights | {"group_size": self.group_size}}

    def tensors(self, floats: torch.Tensor, chosen: Any, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """The tensors of a matrix by their suffixes, from its F32 values and the scales that were chosen for it.

        `chosen` has the bits of a code, the inputs in a group, and the scales as F32, row by row.
        """
        _, group, data = chosen
        rows, columns = floats.shape
        scales = torch.frombuffer(data, dtype=torch.float32).view(rows, -1)
        scales = scales.repeat_interleave(group // self.group_size, 1)[:, : columns // self.group_size, None]
        groups = floats.view(rows, -1, self.group_size)
        codes = (groups / scales.where(scales != 0, 1)).round_()
        if not torch.equal(codes * scales, groups):
            raise RuntimeError("the packed weights are not whole multiples of their scales, so they cannot be saved")
        # Codes are stored from zero up, the first in the lowest bits of each word.
        stored = (codes.view(rows, columns) + 2 ** (self.bits - 1)).to(torch.uint8)
        if self.bits == 4:
            stored = stored[:, ::2] | stored[:, 1::2] << 4
        return {
            "weight_packed": stored.view(torch.int32),
            # BF16 holds them exactly. Readers multiply in the type of the scales, so an F32 model keeps its own.
            "weight_scale": scales[..., 0].to(torch.float32 if dtype == torch.float32 else torch.bfloat16).contiguous(),
            "weight_shape": torch.tensor([rows, columns], device="cpu"),
        }
