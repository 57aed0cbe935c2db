"""Times `moe_cpu.Linear` beside PyTorch's dense products, at 4096 inputs and 4096 outputs.

It needs moe_cpu and PyTorch. Both are called from Python on PyTorch's threads, and take turns. Each has 1 GiB of copies
of its weights in rotation, so that they come from DRAM, and every result is checked against float64.
"""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial

import moe_cpu
import torch
import torch.nn.functional as F
from workload import Matrix, make

SIZE = 4096
ROTATION_BYTES = 1 << 30
TURNS = 5
SECONDS_A_TURN = 0.2
Product = Callable[[torch.Tensor], torch.Tensor]


def ours(kind: str, matrix: Matrix) -> tuple[Product, int]:
    """One copy of the layer, and its bytes."""
    weight = moe_cpu.Projection(matrix.codes)
    if kind == "fp8":
        weight = moe_cpu.Projection(matrix.codes.view(torch.float8_e4m3fn), scales=matrix.scales, block=(128, 128))
    elif kind == "k2":
        weight = moe_cpu.Projection(matrix.codes, scales=matrix.scales)
    linear = moe_cpu.Linear(weight, in_features=SIZE, out_features=SIZE)
    return linear, linear.nbytes


def in_floats(matrix: Matrix, dtype: torch.dtype) -> tuple[Product, int]:
    weight = matrix.values.to(dtype, copy=True)
    return lambda x: F.linear(x.to(dtype), weight), weight.nbytes


def in_int4(matrix: Matrix) -> tuple[Product, int]:
    """PyTorch's own kernel for int4 in groups, which torchao uses on CPUs."""
    nibbles = torch.stack([matrix.codes & 15, matrix.codes >> 4], -1).flatten(1).int()
    codes = torch.ops.aten._convert_weight_to_int4pack_for_cpu(nibbles, 1)
    scales = torch.stack([matrix.scales.T, torch.zeros_like(matrix.scales.T)], -1).contiguous()
    return lambda x: torch.ops.aten._weight_int4pack_mm_for_cpu(x, codes, 32, scales), codes.nbytes + scales.nbytes


class Contender:
    def __init__(self, matrix: Matrix, load: Callable[[Matrix], tuple[Product, int]]) -> None:
        first, size = load(matrix)
        self.values = matrix.values
        self.copies = itertools.cycle([first, *(load(matrix)[0] for _ in range(ROTATION_BYTES // size))])

    def turn(self, x: torch.Tensor) -> list[float]:
        """The seconds of each of some calls."""
        times = list[float]()
        while sum(times) < SECONDS_A_TURN:
            product, start = next(self.copies), time.perf_counter()
            output = product(x)
            times.append(time.perf_counter() - start)
        expected = self.values.double() @ x[-1].double()
        error = (output[-1] - expected).norm() / expected.norm()
        if not error < 5e-3:
            raise SystemExit(f"a result is off by {error:.1e}")
        return times


def main() -> None:
    torch.manual_seed(0)
    matrices = {kind: make(kind, SIZE, SIZE) for kind in ("bf16", "fp8", "k2")}
    contenders = {f"ours {kind}": Contender(matrix, partial(ours, kind)) for kind, matrix in matrices.items()}
    contenders["PyTorch f32"] = Contender(matrices["bf16"], partial(in_floats, dtype=torch.float32))
    contenders["PyTorch bf16"] = Contender(matrices["bf16"], partial(in_floats, dtype=torch.bfloat16))
    contenders["PyTorch int4"] = Contender(matrices["k2"], in_int4)
    print(f"median ms, {torch.get_num_threads()} threads, PyTorch {torch.__version__}")
    print("tokens", *(f"{name:>13}" for name in contenders))
    for tokens in 1, 8, 64, 512:
        x = torch.randn(tokens, SIZE).bfloat16()
        times = {name: list[float]() for name in contenders}
        for _, name in itertools.product(range(TURNS), contenders):
            times[name] += contenders[name].turn(x)
        print(f"{tokens:6}", *(f"{1e3 * statistics.median(own):13.3f}" for own in times.values()), flush=True)


if __name__ == "__main__":
    with torch.no_grad():
        main()
