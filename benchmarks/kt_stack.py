"""Times a stack of layers through ``KTMoEWrapper``, with one library behind it. It needs an NVIDIA GPU.

python benchmarks/kt_stack.py {moe_cpu,kt_kernel} METHOD [--precision fast] [--shape deepseek-v3]

``docs/performance.md`` has the method. Each library needs a process of its own, since idle workers spin.
"""

import argparse
import importlib
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from export import save_layer
from workload import DISTINCT, TOP_K, Matrix, make

# The hidden size, the width, the experts and the layers.
SHAPES = {"qwen3-30b": (2048, 768, 128, 8), "deepseek-v3": (7168, 2048, 32, 3)}
# The kind of weights that each method loads.
METHODS = {"BF16": "bf16", "AMXINT8": "bf16", "FP8": "fp8", "RAWINT4": "int4"}
MOST_GRAPH_TOKENS = 64


def stored(kind: str, matrix: Matrix) -> dict[str, torch.Tensor]:
    if kind == "int4":
        shape = torch.tensor(matrix.values.shape)
        return {"weight_packed": matrix.codes.view(torch.int32), "weight_scale": matrix.scales, "weight_shape": shape}
    if kind == "fp8":
        return {"weight": matrix.codes.view(torch.float8_e4m3fn), "weight_scale_inv": matrix.scales}
    return {"weight": matrix.codes}


def load(given: argparse.Namespace, samples: list[list[Matrix]], folder: str) -> list[Any]:
    """Every layer loads the same weights, into memory of its own."""
    hidden, width, experts, depth = SHAPES[given.shape]
    is_ours, quantizes = given.library == "moe_cpu", given.method == "AMXINT8"
    wrapper = importlib.import_module("moe_cpu.kt" if is_ours else "kt_kernel").KTMoEWrapper
    wrapper.set_capture_batch_sizes([count for count in given.tokens if count <= MOST_GRAPH_TOKENS])
    save_layer(
        Path(folder), given.method, [[stored(METHODS[given.method], it) for it in few] for few in samples], experts
    )
    settings = 0, experts, TOP_K, hidden, width, None, given.threads, 1, folder, max(given.tokens)
    own = {"precision": given.precision} if is_ours else {"cpu_save": quantizes}
    layers = [wrapper(*settings, method=given.method, **own) for _ in range(depth)]
    for layer in layers:
        if quantizes:
            stacks = [torch.stack([few[at % DISTINCT].codes for at in range(experts)]) for few in samples]
            layer.load_weights_from_tensors(*stacks, torch.arange(experts))
        else:
            layer.load_weights(torch.arange(experts))
    return layers


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", choices=["moe_cpu", "kt_kernel"])
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("--precision", default="accurate")
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-30b")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 64, 512, 4096])
    parser.add_argument("--threads", type=int, default=14)
    parser.add_argument("--seconds", type=float, default=0.6)
    given = parser.parse_args()
    hidden, width, experts, _ = SHAPES[given.shape]
    shapes = [(width, hidden), (width, hidden), (hidden, width)]
    samples = [[make(METHODS[given.method], *shape) for _ in range(DISTINCT)] for shape in shapes]
    with tempfile.TemporaryDirectory() as folder:
        layers = load(given, samples, folder)
    torch.set_num_threads(1)
    on_gpu = [(hidden, hidden), (experts, hidden), *shapes[1:]]
    attention, router, shared_up, shared_down = (make("bf16", *shape).codes.cuda() for shape in on_gpu)

    def decode(x: torch.Tensor) -> list[torch.Tensor]:
        """Gives the last layer's input, routing and routed output."""
        stream = torch.cuda.current_stream().cuda_stream
        for layer in layers:
            normal = F.rms_norm(x @ attention.T, [hidden])
            best, ids = (normal @ router.T).float().topk(TOP_K)
            layer.submit_forward(normal, ids, mix := best.softmax(-1), stream)
            shared = F.silu(normal @ shared_up.T) @ shared_down.T
            x = normal + shared + (routed := layer.sync_forward(normal, stream))
        return [normal, ids, mix, routed.clone()]

    for tokens in given.tokens:
        x, graph, times = torch.randn(tokens, hidden).bfloat16().cuda(), torch.cuda.CUDAGraph(), list[float]()
        last = decode(x)
        if tokens <= MOST_GRAPH_TOKENS:
            with torch.cuda.graph(graph):
                last = decode(x)
        while len(times) < 3 or sum(times) < given.seconds:
            x.normal_()
            torch.cuda.synchronize()
            start = time.perf_counter()
            if tokens <= MOST_GRAPH_TOKENS:
                graph.replay()
            else:
                last = decode(x)
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        (normal, ids, mix, routed), expected = last, torch.zeros(tokens, hidden).cuda()
        for sample in range(DISTINCT):
            gate, up, down = (few[sample].values.cuda() for few in samples)
            share = (mix * (ids % DISTINCT == sample)).sum(1, keepdim=True)
            expected += share * (F.silu(normal.float() @ gate.T) * (normal.float() @ up.T) @ down.T)
        error = (routed - expected).norm() / expected.norm()
        print(f"{tokens:>5} tokens: {1e3 * statistics.median(times) / len(layers):.3g} ms a layer, error {error:.1e}")


if __name__ == "__main__":
    main()
