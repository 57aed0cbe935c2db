"""A stack of MoE layers with some experts on an NVIDIA GPU and the rest on moe_cpu.

It checks the stack against an all-GPU reference, eagerly and in CUDA graphs, then times the hand-off and the overlap.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from moe_cpu.kt import KTMoEWrapper

LAYERS, EXPERTS, TOP_K, HIDDEN, WIDTH = 8, 16, 4, 7168, 512
SIZES = [1, 2, 5, 16]


def current() -> int:
    return int(torch.cuda.current_stream().cuda_stream)


class Layer:
    def __init__(self, index: int, threads: int) -> None:
        shapes = [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
        self.weights = [(torch.randn(EXPERTS, *shape, device="cuda") * shape[1] ** -0.5).bfloat16() for shape in shapes]
        self.on_gpu = torch.zeros(EXPERTS, dtype=torch.bool, device="cuda")
        self.cpu = KTMoEWrapper(index, EXPERTS, TOP_K, HIDDEN, WIDTH, None, threads, 1, "", 16, method="BF16")
        gate, up, down = (weights.cpu() for weights in self.weights)
        self.cpu.load_weights_from_tensors(gate, up, down)
        self.side = torch.cuda.Stream()

    def place(self, mask: torch.Tensor) -> None:
        self.on_gpu.copy_(mask)
        self.cpu.gpu_experts_mask.copy_(mask)

    def gpu(self, x: torch.Tensor, ids: torch.Tensor, mix: torch.Tensor, everything: bool = False) -> torch.Tensor:
        """Every expert on every token, weighted by zero where it does not apply. The reference works in float32."""
        gate, up, down = (weights.float() if everything else weights for weights in self.weights)
        x, shares = x.to(gate.dtype), torch.zeros(len(x), EXPERTS, device="cuda").scatter_(1, ids, mix)
        results: torch.Tensor = (F.silu(x @ gate.mT) * (x @ up.mT)) @ down.mT
        return (results * (shares if everything else shares * self.on_gpu).T[..., None]).sum(0)

    def hybrid(self, x: torch.Tensor, ids: torch.Tensor, mix: torch.Tensor) -> torch.Tensor:
        """As in SGLang, the exchange has a stream of its own."""
        self.side.wait_stream(torch.cuda.current_stream())
        self.cpu.submit_forward(x, ids, mix, self.side.cuda_stream)
        own = self.gpu(x, ids, mix)
        other = self.cpu.sync_forward(x, self.side.cuda_stream)
        torch.cuda.current_stream().wait_stream(self.side)
        return own + other


class Inputs:
    """Routing is an input, so that a near tie cannot send the stack and its reference different ways."""

    def __init__(self, tokens: int) -> None:
        self.x = torch.empty(tokens, HIDDEN, dtype=torch.bfloat16, device="cuda")
        self.mix, self.ids = torch.rand(LAYERS, tokens, EXPERTS, device="cuda").topk(TOP_K)
        self.change()

    def change(self) -> None:
        self.x.normal_()
        torch.topk(torch.rand(LAYERS, len(self.x), EXPERTS, device="cuda"), TOP_K, out=(self.mix, self.ids))

    def run(self, layers: list[Layer], block: Callable[..., torch.Tensor]) -> torch.Tensor:
        x = self.x.float()
        for layer, ids, mix in zip(layers, self.ids, self.mix, strict=True):
            x = x + block(layer, F.rms_norm(x, [HIDDEN]).bfloat16(), ids, mix)
        return x - self.x

    def error(self, layers: list[Layer], found: torch.Tensor) -> float:
        expected = self.run(layers, lambda layer, *batch: layer.gpu(*batch, everything=True))
        return float(((found - expected).norm() / expected.norm()).nan_to_num(torch.inf))


def capture(call: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def microseconds(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Each call's time per layer, as a graph. They take turns, and the median counts."""
    graphs = {name: capture(call)[0] for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(15):
        for name, graph in graphs.items():
            graph.replay()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(20):
                graph.replay()
            torch.cuda.synchronize()
            times[name].append((time.perf_counter() - start) * 1e6 / 20 / LAYERS)
    return {name: statistics.median(values) for name, values in times.items()}


def check(layers: list[Layer], replays: int) -> None:
    inputs = [Inputs(tokens) for tokens in SIZES]
    eager = max(one.error(layers, one.run(layers, Layer.hybrid)) for one in [*inputs, Inputs(100)])
    graphs, worst = [capture(lambda one=one: one.run(layers, Layer.hybrid)) for one in inputs], 0.0  # type: ignore[misc]
    for turn in range(replays):
        one, (graph, output) = inputs[turn % len(SIZES)], graphs[turn % len(SIZES)]
        if turn % 97 == 0:
            layers[turn % LAYERS].place(torch.rand(EXPERTS) < 0.5)
        one.change()
        graph.replay()
        worst = max(worst, one.error(layers, output))
    print(f"error against the all-GPU reference: {eager:.1e} eagerly, at most {worst:.1e} in {replays} replays")
    if not max(eager, worst) < 2e-2:
        raise SystemExit("the hybrid stack does not match")


def time_hand_off() -> None:
    """One token with every expert masked, so that the CPU has only zeros to write."""
    one, everything = Inputs(1), torch.ones(EXPERTS, dtype=torch.bool)

    def exchange(callbacks: bool) -> Callable[[], object]:
        cpu = KTMoEWrapper(
            0, EXPERTS, TOP_K, HIDDEN, 1, everything, 1, 1, "", 1, method="BF16", host_callbacks=callbacks
        )
        ones = torch.ones(EXPERTS, 1, HIDDEN)
        cpu.load_weights_from_tensors(ones, ones, ones.mT)
        return lambda: [one.x.add_(cpu.forward(one.x, one.ids[0], one.mix[0], current())) for _ in range(LAYERS)]

    times = microseconds({"flags": exchange(False), "callbacks": exchange(True)})
    flags, callbacks = times["flags"], times["callbacks"]
    print(f"hand-off: {flags:.1f} us with flags, {callbacks:.1f} us with two callbacks ({flags / callbacks:.0%})")


def time_overlap(layers: list[Layer]) -> None:
    one = Inputs(1)
    one.ids[:] = torch.arange(TOP_K)
    for layer in layers:
        layer.place(torch.arange(EXPERTS) > 0)
    blocks = {"gpu": Layer.gpu, "cpu": lambda layer, *batch: layer.cpu.forward(*batch, current()), "both": Layer.hybrid}
    blocks["neither"] = lambda layer, x, *routing: x
    times = microseconds({name: lambda block=block: one.run(layers, block) for name, block in blocks.items()})  # type: ignore[misc]
    gpu, cpu, both = (times[name] - times["neither"] for name in ("gpu", "cpu", "both"))
    print(f"a layer, with one expert on the CPU: GPU alone {gpu:.0f} us, CPU alone {cpu:.0f} us, both {both:.0f} us")
    print(f"{min(gpu + cpu - both, gpu, cpu) / cpu:.0%} of the CPU's time overlaps the GPU's")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replays", type=int, default=10_000)
    parser.add_argument("--threads", type=int, default=8)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    layers = [Layer(index, arguments.threads) for index in range(LAYERS)]
    for layer in layers:
        layer.place(torch.rand(EXPERTS) < 0.5)
    print(f"{torch.cuda.get_device_name()}; {layers[0].cpu.isa} on {arguments.threads} threads")
    check(layers, arguments.replays)
    time_hand_off()
    time_overlap(layers)
    time.sleep(0.5)
    start = time.process_time()
    time.sleep(5)
    print(f"idle: {(time.process_time() - start) / 5:.2%} of a core")


if __name__ == "__main__":
    main()
