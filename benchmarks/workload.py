"""The weights, routing and timing that every peer gets: the same method as `moe bench`, at the Qwen3-30B-A3B shape."""

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

EXPERTS, TOP_K, HIDDEN, WIDTH = 128, 8, 2048, 768
DISTINCT = 3
Forward = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes a layer's number, hidden states, ids and weights."""


class Matrix(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    values: torch.Tensor


def make(kind: str, rows: int, columns: int) -> Matrix:
    normal, size = torch.randn(rows, columns), columns**-0.5
    if kind == "bf16":
        codes = (normal * size).bfloat16()
        return Matrix(codes, torch.empty(0), codes.float())
    if kind == "fp8":
        codes = (100 * normal).clamp(-448, 448).to(torch.float8_e4m3fn)
        scales = (0.75 + torch.rand(rows // 128, columns // 128) / 2) * size / 100
        return Matrix(codes.view(torch.uint8), scales, codes.float() * scales.kron(torch.ones(128, 128)))
    nibbles = (2.5 * normal + 8.5).clamp(0, 15).to(torch.uint8)
    group = 16 if kind == "nvfp4" else 32
    values, scales = nibbles - 8.0, ((0.75 + torch.rand(rows, columns // group) / 2) * size / 2.5).bfloat16()
    if kind in ("mxfp4", "nvfp4"):
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        values = torch.cat([sizes, -sizes])[nibbles.int()]
    if kind == "mxfp4":
        scales = scales.log2().floor().exp2()
    return Matrix(nibbles[:, ::2] | nibbles[:, 1::2] << 4, scales, values * scales.repeat_interleave(group, 1))


class Weights:
    """Codes and scales of gate, up and down, [experts, ...]. Each expert is a copy of one of a few."""

    def __init__(self, make: Callable[[int, int], Matrix]) -> None:
        """`make` gives a matrix of so many rows and columns."""
        shapes = [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
        self.samples = [[make(*shape) for _ in range(DISTINCT)] for shape in shapes]
        self.codes, self.scales = (
            [torch.stack([few[at % DISTINCT][field] for at in range(EXPERTS)]) for few in self.samples]
            for field in (0, 1)
        )
        self.layers = math.ceil(2**30 / sum(tensor.nbytes for tensor in self.codes + self.scales))
        self.turn = 0

    def time(self, forward: Forward, tokens: int, seconds: float, dtype: torch.dtype) -> dict[str, float]:
        """The median of calls with fresh routing, after one to warm up, and the error of the last call's last token."""
        x, times = torch.randn(tokens, HIDDEN).to(dtype), list[float]()
        while len(times) < 2 or sum(times[1:]) < seconds:
            mix, ids = torch.rand(tokens, EXPERTS).topk(TOP_K)
            mix /= mix.sum(1, keepdim=True)
            self.turn, start = self.turn + 1, time.perf_counter()
            output = forward(self.turn % self.layers, x, ids, mix)
            times.append(time.perf_counter() - start)
        expected, token = torch.zeros(HIDDEN), x[-1].float()
        for expert, share in zip(ids[-1].tolist(), mix[-1], strict=True):
            gate, up, down = (few[expert % DISTINCT].values for few in self.samples)
            expected += share * (down @ (torch.nn.functional.silu(gate @ token) * (up @ token)))
        return {
            "ms": 1e3 * statistics.median(times[1:]),
            "error": float((output[-1] - expected).norm() / expected.norm()),
        }
