"""Draws the README's plot from the figures in the manual's tables. It needs matplotlib."""

import re
import statistics
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
# In a prompt, and in decoding.
Ratios = tuple[float, float]


def row(page: str, *marks: str) -> list[list[float]]:
    """The numbers in each cell of a table's row, from the last of `marks` on. The others lead up to it."""
    text = (DOCS / page).read_text()
    for mark in marks:
        text = text[text.index(mark) + len(mark) :]
    cells = text.splitlines()[0].split("|")
    return [[float(it) for it in re.findall(r"\d+(?:\.\d+)?", cell)] for cell in cells]


def under_host(page: str, name: str) -> list[float]:
    """The ratios, which end the cells."""
    return [cell[-1] for cell in row(page, "## Speed", f"| {name} |")[:2]]


def over_time(ours: list[list[float]], *theirs: list[list[float]]) -> Ratios:
    """The best of their times over ours, given cells for 1, 8, 64 and 512 tokens."""
    prompt, decoding = (min(statistics.mean(it[at]) for it in theirs) / statistics.mean(ours[at]) for at in (3, 0))
    return prompt, decoding


def on_avx512(weights: str) -> Ratios:
    def times(library: str) -> list[list[float]]:
        return [cell[:1] for cell in row("performance.md", "### On AVX-512", f"| {weights} ", f"| {library} |")]

    return over_time(times("**ours**"), times("kt-kernel"), times("kt-kernel, AVX2"))


def on_amx(method: str, ours: str) -> Ratios:
    return over_time(
        *(row("performance.md", "### On AMX", f"| `{method}` ", f"| {it} |") for it in (ours, "kt-kernel"))
    )


def main() -> None:
    beside_ik = row("performance.md", "## GGUF", "| Q4_K |")[2]
    bars = {
        "llama.cpp: whole model, Q4_K_M, AVX2": under_host("llama-cpp.md", "Q4_K_M"),
        "vLLM: whole model, BF16, AVX2": under_host("vllm.md", "Compiled"),
        "transformers: whole model, BF16, AVX2": under_host("transformers.md", "`load`")[::-1],
        "ik_llama.cpp: layer, Q4_K, AVX2": (beside_ik[3], beside_ik[0]),
        "kt-kernel: layer, BF16, AVX-512": on_avx512("bf16"),
        "kt-kernel: layer, FP8, AVX-512": on_avx512("fp8"),
        "kt-kernel: layer, BF16, AMX": on_amx("BF16", "**ours**"),
        "kt-kernel: layer, int8, AMX": on_amx("AMXINT8", "**ours**, `fast`"),
    }
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "summary"})
    figure, axes = pyplot.subplots(figsize=(8, 4.4), layout="constrained")
    for index, name in enumerate(["Prompts", "Decoding"]):
        places = [at + 0.4 * index - 0.2 for at in range(len(bars))]
        drawn = axes.barh(places, [ratios[index] for ratios in bars.values()], height=0.38, label=name)
        axes.bar_label(drawn, fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=1, label="The peer")
    axes.set_yticks(range(len(bars)), list(bars))
    axes.invert_yaxis()
    axes.set_xlabel("Our speed over the peer's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
