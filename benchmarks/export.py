"""Weight export beside kt-kernel's, on a machine with an NVIDIA GPU. ``docs/sglang.md`` has the method."""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import moe_cpu.kt
import torch
from safetensors.torch import save_file

# The hidden size, the width, and the counts of GPU ranks.
SHAPES = {"qwen3-30b": (2048, 768, (1, 2)), "deepseek-v3": (7168, 2048, (1, 8))}
# Bits in a code, the rows and columns that share a scale, and the bytes of an exported scale.
METHODS = {
    "BF16": (16, 1, 1, 0),
    "FP8": (8, 128, 128, 4),
    "FP8_PERCHANNEL": (8, 1, 1 << 20, 4),
    "RAWINT4": (4, 1, 32, 2),
    "MXFP4": (4, 1, 32, 2),
    "NVFP4": (4, 1, 16, 2),
    "MXFP8": (8, 1, 32, 1),
}
# Several times any last-level cache.
LAYER_BYTES = 1 << 30
# kt-kernel's idle workers spin for 50 ms, and our poller stays awake for 100.
REST = 0.12


def projection(method: str, rows: int, columns: int) -> dict[str, torch.Tensor]:
    _, block_rows, block_columns, _ = METHODS[method]
    floats = torch.randn(rows, columns)
    if method == "BF16":
        return {"weight": floats.bfloat16()}
    fp8, nibbles = (50 * floats).to(torch.float8_e4m3fn), torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
    scales = 0.5 + torch.rand(rows // block_rows, -(-columns // block_columns))
    powers = (118 + 2 * scales).to(torch.uint8)
    return {
        "FP8": {"weight": fp8, "weight_scale_inv": scales},
        "FP8_PERCHANNEL": {"weight": fp8, "weight_scale": scales},
        "RAWINT4": {
            "weight_packed": nibbles.view(torch.int32),
            "weight_scale": scales.bfloat16(),
            "weight_shape": torch.tensor([rows, columns]),
        },
        "MXFP4": {"weight": nibbles.view(torch.int8), "scale": powers},
        "NVFP4": {"weight": nibbles, "weight_scale": scales.to(torch.float8_e4m3fn), "weight_scale_2": torch.rand(())},
        "MXFP8": {"weight": fp8, "weight_scale_inv": powers},
    }[method]


def save_layer(folder: Path, method: str, samples: list[list[dict[str, torch.Tensor]]], experts: int) -> None:
    """Saves under the names that kt-kernel looks for. The few `samples` of gate, up and down take turns."""
    block, names = {
        "MXFP4": ("layers.0.ffn", ["w1", "w3", "w2"]),
        "MXFP8": ("model.layers.0.block_sparse_moe", ["w1", "w3", "w2"]),
    }.get(method, ("model.layers.0.mlp", ["gate_proj", "up_proj", "down_proj"]))
    tensors: dict[str, torch.Tensor] = {}
    for name, few in zip(names, samples, strict=True):
        for expert in range(experts):
            own = few[expert % len(few)].items()
            tensors |= {f"{block}.experts.{expert}.{name}.{suffix}": it.clone() for suffix, it in own}
    save_file(tensors, folder / "model.safetensors")
    int4 = {"a": {"weights": {"num_bits": 4, "group_size": 32, "type": "int"}}}
    quantization = {
        "FP8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
        "RAWINT4": {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": int4},
        "NVFP4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    }.get(method)
    (folder / "config.json").write_text(json.dumps({"hidden_act": "silu", "quantization_config": quantization}))


class Slots:
    """Two pinned slots for each rank's four tensors, and their places on the GPU."""

    def __init__(self, method: str, hidden: int, width: int, ranks: int) -> None:
        bits, rows, columns, scale_bytes = METHODS[method]
        sizes = []
        for outputs, inputs in (2 * width // ranks, hidden), (hidden, width // ranks):
            sizes += [outputs * inputs * bits // 8, outputs // rows * -(-inputs // columns) * scale_bytes]
        self.ranks = ranks
        self.host = [torch.zeros(2, ranks, size, dtype=torch.uint8, pin_memory=True) for size in sizes]
        self.gpu = [it[0].cuda() for it in self.host]
        self.addresses = [[[rank.data_ptr() for rank in it[slot]] for it in self.host] for slot in (0, 1)]
        self.nbytes = ranks * sum(sizes)

    def stream(self, layer: Any, experts: int, copies: bool) -> float:
        """Seconds for all experts, in SGLang's order of calls."""
        events = [torch.cuda.Event() for _ in range(experts)]
        start = time.perf_counter()
        layer.submit_write_weight_scale_to_buffer(self.ranks, 0, *self.addresses[0])
        for expert in range(experts):
            layer.sync_write_weight_scale_to_buffer()
            if expert + 1 < experts:
                if copies and expert > 0:
                    events[expert - 1].synchronize()
                layer.submit_write_weight_scale_to_buffer(self.ranks, expert + 1, *self.addresses[(expert + 1) % 2])
            if copies:
                for host, gpu in zip(self.host, self.gpu, strict=True):
                    gpu.copy_(host[expert % 2], non_blocking=True)
                events[expert].record()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def contents(self, layer: Any) -> list[torch.Tensor]:
        for tensor in self.host:
            tensor.zero_()
        self.stream(layer, 2, copies=False)
        return [it.clone() for it in self.host]


def compare(layers: list[Any], slots: Slots, experts: int, rounds: int) -> str:
    ours, theirs = map(slots.contents, layers)
    if not all(map(torch.equal, ours, theirs)) or not ours[0].any():
        raise SystemExit(f"{layers[0].method}: the two libraries wrote different bytes")
    cells = []
    for copies in False, True:
        seconds: list[list[float]] = [[], []]
        for _ in range(rounds):
            for layer, own in zip(layers, seconds, strict=True):
                time.sleep(REST)
                slots.stream(layer, 4, copies)
                own.append(slots.stream(layer, experts, copies))
        speeds = [experts * slots.nbytes / statistics.median(own) / 1e9 for own in seconds]
        cells.append(f"{speeds[0]:.0f} | {speeds[1]:.0f} | {speeds[0] / speeds[1]:.2f}")
    return " | ".join(cells)


def main() -> None:
    import kt_kernel

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=14)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    arguments = parser.parse_args()
    print("| Shape | Method | Ranks | GB/s alone: ours | kt-kernel | ratio | With copies: ours | kt-kernel | ratio |")
    for shape in arguments.shapes:
        hidden, width, counts = SHAPES[shape]
        for method in arguments.methods:
            experts = 8 * LAYER_BYTES // (3 * hidden * width * METHODS[method][0])
            # kt-kernel has NVFP4 only among its operators for AVX2.
            os.environ["KT_MXFP4_BACKEND"] = "avx2" if method == "NVFP4" else ""
            with tempfile.TemporaryDirectory() as folder:
                shapes = [(width, hidden), (width, hidden), (hidden, width)]
                samples = [[projection(method, *it) for _ in range(3)] for it in shapes]
                save_layer(Path(folder), method, samples, experts)
                settings = 0, experts, 8, hidden, width, None, arguments.threads, 1, folder, 16
                layers = [it.KTMoEWrapper(*settings, method=method) for it in (moe_cpu.kt, kt_kernel)]
                for layer in layers:
                    layer.load_weights(torch.arange(experts))
            for ranks in counts:
                cells = compare(layers, Slots(method, hidden, width, ranks), experts, arguments.rounds)
                print(f"| {shape} | {method} | {ranks} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
