"""Times one layer of experts in ggml's own CPU kernels, in turn with ``moe bench``.

python benchmarks/ggml_layer.py target/release/moe LLAMA_LIB [--types Q4_0 Q4_K] [--precision fast]

``LLAMA_LIB`` is the folder of a llama.cpp's libraries, such as ``llama_cpp/lib`` in llama-cpp-python. ggml is timed
with plain weights and with repacked ones, and the faster counts.
"""

import argparse
import ctypes
import json
import math
import subprocess
from ctypes import c_bool, c_char_p, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import gguf
import torch
from make_model import Blocks
from workload import EXPERTS, HIDDEN, TOP_K, WIDTH, Forward, Matrix, Weights

F32, I32 = int(gguf.GGMLQuantizationType.F32), int(gguf.GGMLQuantizationType.I32)


class InitParams(ctypes.Structure):
    _fields_ = [("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool)]


class Ggml:
    """Calls ggml's functions by name. Integers are passed in 64 bits, and results are read as pointers."""

    def __init__(self, folder: Path) -> None:
        self.library = ctypes.CDLL(str(folder / "libggml-cpu.so"))

    def __call__(self, name: str, *arguments: Any) -> Any:
        function = self.library[f"ggml_{name}"]
        function.restype = c_void_p
        return function(*(c_int64(it) if isinstance(it, int) else it for it in arguments))

    def context(self) -> Any:
        return self("init", InitParams(1 << 22, None, True))

    def repacking_buffer_type(self, cpu: int) -> int:
        address = self("backend_reg_get_proc_address", self("backend_cpu_reg"), b"ggml_backend_dev_get_extra_bufts")
        kinds = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(self("backend_get_device", cpu))
        found: int = next(it for it in kinds if b"REPACK" in (c_char_p(self("backend_buft_name", it)).value or b""))
        return found


def layers(ggml: Ggml, weights: Weights, kind: int, cpu: int, buffer_type: int) -> tuple[Forward, list[int]]:
    """The nodes that llama.cpp builds for a layer, on copies of the weights. It also gives the buffers to free."""
    context, shapes = ggml.context(), [(HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)]
    stored = [[ggml("new_tensor_3d", context, kind, *it, EXPERTS) for it in shapes] for _ in range(weights.layers)]
    buffers = [ggml("backend_alloc_ctx_tensors_from_buft", context, buffer_type)]
    for tensors in stored:
        for tensor, codes in zip(tensors, weights.codes, strict=True):
            ggml("backend_tensor_set", tensor, codes.data_ptr(), 0, codes.nbytes)
    graphs: dict[int, tuple[list[int], list[tuple[int, int]]]] = {}

    def build(tokens: int) -> tuple[list[int], list[tuple[int, int]]]:
        """The three inputs, and each layer's graph and output."""
        own, built = ggml.context(), []
        sizes = [(F32, HIDDEN, 1, tokens), (I32, TOP_K, tokens, 1), (F32, 1, TOP_K, tokens)]
        inputs = x, ids, mix = [ggml("new_tensor_3d", own, *it) for it in sizes]
        for gate, up, down in stored:
            inner = ggml("swiglu_split", own, *(ggml("mul_mat_id", own, it, x, ids) for it in (gate, up)))
            each = ggml("mul", own, ggml("mul_mat_id", own, down, inner, ids), mix)
            row = 4 * HIDDEN
            output, *others = (ggml("view_2d", own, each, HIDDEN, tokens, TOP_K * row, k * row) for k in range(TOP_K))
            for other in others:
                output = ggml("add", own, output, other)
            built.append((ggml("new_graph", own), output))
            ggml("build_forward_expand", *built[-1])
        buffers.append(ggml("backend_alloc_ctx_tensors", own, cpu))
        ggml("backend_buffer_clear", buffers[-1], 0)
        return inputs, built

    def forward(layer: int, x: torch.Tensor, ids: torch.Tensor, mix: torch.Tensor) -> torch.Tensor:
        if len(x) not in graphs:
            graphs[len(x)] = build(len(x))
        (inputs, built), result = graphs[len(x)], torch.empty_like(x)
        for tensor, values in zip(inputs, (x, ids.int(), mix), strict=True):
            ggml("backend_tensor_set", tensor, values.data_ptr(), 0, values.nbytes)
        ggml("backend_graph_compute", cpu, built[layer][0])
        ggml("backend_tensor_get", built[layer][1], result.data_ptr(), 0, result.nbytes)
        return result

    return forward, buffers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("moe", type=Path)
    parser.add_argument("libraries", type=Path)
    parser.add_argument("--types", nargs="+", default=["Q4_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"])
    parser.add_argument(
        "--repacked", nargs="*", default=["Q4_0", "Q4_K"], help="the types that ggml repacks on this CPU"
    )
    for flag, default in {"precision": "accurate", "threads": "2", "tokens": "1,8,64,512", "seconds": "0.3"}.items():
        parser.add_argument(f"--{flag}", default=default)
    given = parser.parse_args()
    torch.set_num_threads(1)
    ggml, blocks = Ggml(given.libraries), Blocks(given.libraries / "libggml-base.so")
    cpu = ggml("backend_cpu_init")
    ggml("backend_cpu_set_n_threads", cpu, int(given.threads))
    print("| Type | Ours, ms | Error | Its time over ours | Its error |")
    for name in given.types:
        kind = gguf.GGMLQuantizationType[name]

        def make(rows: int, columns: int, kind: Any = kind) -> Matrix:
            data = blocks.draw(kind, rows * columns, 1 / math.sqrt(columns)).reshape(rows, -1)
            return Matrix(torch.from_numpy(data), torch.empty(0), torch.from_numpy(gguf.dequantize(data, kind)))

        weights, runs = Weights(make), []
        repacking = [ggml.repacking_buffer_type(cpu)] if name in given.repacked else []
        for buffer_type in [ggml("backend_cpu_buffer_type"), *repacking]:
            forward, buffers = layers(ggml, weights, int(kind), cpu, buffer_type)
            counts = map(int, given.tokens.split(","))
            runs.append([weights.time(forward, count, float(given.seconds), torch.float32) for count in counts])
            for buffer in buffers:
                ggml("backend_buffer_free", buffer)
        theirs = [min(cell, key=lambda it: it["ms"]) for cell in zip(*runs, strict=True)]
        flags = [f"--{flag}={getattr(given, flag)}" for flag in ("precision", "threads", "tokens", "seconds")]
        bench = [given.moe, "bench", "--json", "--format", "mxfp4-gguf" if name == "MXFP4" else name, *flags]
        ours = [json.loads(line) for line in subprocess.check_output(bench, text=True).splitlines()]
        times = ", ".join(f"{it['ms']:.3g}" for it in ours)
        ratios = ", ".join(f"{peer['ms'] / own['ms']:.2f}" for own, peer in zip(ours, theirs, strict=True))
        own_error, peer_error = (max(it["error"] for it in rows) for rows in (ours, theirs))
        print(f"| {name} | {times} | {own_error:.1e} | {ratios} | {peer_error:.1e} |", flush=True)


if __name__ == "__main__":
    main()
