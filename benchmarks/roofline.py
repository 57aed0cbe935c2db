"""The roofline plot."""

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib import pyplot

Rows = list[dict[str, Any]]


def draw(path: Path, ours: Mapping[str, Rows], peers: Mapping[str, Mapping[str, Rows]]) -> None:
    """A peer is placed at the intensity of the format of ours that it is compared with."""
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "roofline"})
    figure, axes = pyplot.subplots(figsize=(8.5, 4.8), layout="constrained")
    rows = [row for one in ours.values() for row in one]
    read, peak = (statistics.median(row[key] for row in rows) for key in ("read_gbps", "peak_gflops"))
    for factor, style, name in (1.15, "-", "accurate"), (1.6, ":", "fast"):
        corner = factor * peak / read
        axes.plot([0.8, corner, 200], [0.8 * read, factor * peak, factor * peak], "k" + style, label=f"ceiling, {name}")
    marked = set()
    for name, own in ours.items():
        intensity = [row["gflops"] / row["gbps"] for row in own]
        (line,) = axes.plot(intensity, [row["gflops"] for row in own], "o-", markersize=4, linewidth=1, label=name)
        for peer, theirs in peers.get(name, {}).items():
            rates = [row["gflops"] * row["ms"] / other["ms"] for row, other in zip(own, theirs, strict=True)]
            marker = {"kt": "x", "or": "+", "py": "1"}[peer[:2]]
            axes.plot(intensity, rates, marker, color=line.get_color())
            marked.add(marker)
    for marker, name in ("x", "kt-kernel"), ("+", "ONNX Runtime"), ("1", "PyTorch"):
        if marker in marked:
            axes.plot([], [], "k" + marker, label=name)
    axes.set(xscale="log", yscale="log", xlabel="FLOP per byte of weights", ylabel="GFLOP/s")
    axes.set_title(f"{rows[0]['shape']}, {rows[0]['isa']}, {rows[0]['threads']} threads; a point for each batch size")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
