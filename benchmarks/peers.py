"""Times moe-kernels and its peers in turn, prints a table, and draws the roofline plot."""

import argparse
import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from roofline import Rows, draw

HERE = Path(__file__).parent
# Each of our rows, with its peers of the same accuracy. The peers' int4 stands in for both of ours.
CELLS = {
    "bf16": ["kt bf16", "kt-native bf16", "pytorch bf16"],
    "fp8": ["kt fp8", "kt-native fp8"],
    "int8": [],
    "k2": ["kt int4", "ort int4"],
    "awq": ["kt int4", "ort int4"],
    "mxfp4": ["kt mxfp4", "kt-native mxfp4"],
    "nvfp4": ["kt nvfp4"],
    "k2 fast": ["ort-8bit int4", "kt-native int4"],
    "awq fast": ["ort-8bit int4", "kt-native int4"],
    "mxfp4 fast": [],
}


def rows(command: list[str], **environment: str) -> Rows:
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, env=os.environ | environment)
    return [json.loads(line) for line in done.stdout.splitlines()]


def middle(rounds: list[Rows]) -> Rows:
    """For each token count, the round with the median time."""
    return [sorted(cell, key=lambda row: row["ms"])[(len(cell) - 1) // 2] for cell in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("moe", type=Path)
    parser.add_argument("--isa", default="avx2", help="with avx2, the peers that can be are held to it too")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--tokens", default="1,8,64,512")
    parser.add_argument("--seconds", default="0.5", help="for each cell in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--weights", nargs="+", choices=CELLS, help="time only these rows, and draw no plot")
    parser.add_argument("--plot", type=Path, default=HERE.parent / "target/roofline.svg")
    arguments = parser.parse_args()
    preload = arguments.moe.with_name("kt_nospin.so")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", HERE / "kt_nospin.c", "-o", preload], check=True)
    held = arguments.isa == "avx2"
    limits = (
        {"KT_KERNEL_CPU_VARIANT": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"} if held else {}
    )
    cells = {own: [it for it in CELLS[own] if not (held and "native" in it)] for own in arguments.weights or CELLS}

    def measure(name: str) -> Rows:
        print(f"timing {name}", file=sys.stderr)
        if name in cells:
            flags = [f"--{flag}={getattr(arguments, flag)}" for flag in ("isa", "threads", "tokens", "seconds")]
            precision = "fast" if name.endswith("fast") else "accurate"
            return rows(
                [str(arguments.moe), "bench", "--json", "--format", name.split()[0], "--precision", precision, *flags]
            )
        own = {"LD_PRELOAD": str(preload), "OMP_WAIT_POLICY": "PASSIVE"} if name.startswith("kt") else {}
        given = [*name.split(), arguments.threads, arguments.seconds, *arguments.tokens.split(",")]
        return rows([sys.executable, str(HERE / "drivers.py"), *given], **limits, **own)

    order = list(dict.fromkeys(name for own, peers in cells.items() for name in (own, *peers)))
    rounds = [{name: measure(name) for name in order} for _ in range(arguments.rounds)]
    results = {name: middle([one[name] for one in rounds]) for name in order}
    print(", ".join(f"{name} {version(name)}" for name in ("kt-kernel", "onnxruntime", "torch")))
    print("Ours: ms (floor over time). Peers: ms (their time over ours).\n")
    columns = ["Weights", "Library", *arguments.tokens.split(","), "Error"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for own, peers in cells.items():
        for name in (own, *peers):
            pairs = zip(results[name], results[own], strict=True)
            notes = [
                (row, f"{row['share']:.0%}" if name == own else f"{row['ms'] / base['ms']:.1f}x") for row, base in pairs
            ]
            times = " | ".join(f"{float(format(row['ms'], '.3g')):g} ({note})" for row, note in notes)
            label = f"{own} | **ours**" if name == own else f"| {name.split()[0]}"
            print(f"| {label} | {times} | {max(row['error'] for row in results[name]):.0e} |")
    if arguments.weights:
        return
    draw(
        arguments.plot,
        {own: results[own] for own in cells},
        {own: {it: results[it] for it in cells[own]} for own in cells},
    )


if __name__ == "__main__":
    main()
