"""Times llama.cpp as it is and under `moe exec`, in turn, and compares both with an F16 copy of the model.

python benchmarks/llama_bench.py LLAMA_BIN MODEL.gguf...
"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Our own manual is English that no model has learnt by heart.
TEXT = "".join(page.read_text(encoding="utf-8") for page in sorted(ROOT.glob("docs/*.md")))


def speeds(launcher: list[str], programs: Path, model: str, flags: list[str]) -> list[float]:
    """Tokens a second in a prompt, and in decoding."""
    command = [*launcher, str(programs / "llama-bench"), "-m", model, "-p", "512", "-n", "64", "-r", "3", "-o", "json"]
    done = subprocess.run(command + flags, check=True, capture_output=True, text=True)
    if launcher and "moe-ggml: took" not in done.stderr:
        raise SystemExit(f"the plug-in did not run:\n{done.stderr}")
    return [statistics.median(test["samples_ts"]) for test in json.loads(done.stdout)]


def divergences(launchers: list[list[str]], programs: Path, model: str, flags: list[str]) -> list[float]:
    """Each launcher's mean KL divergence from stock on the same weights in F16, where it rounds tokens far less."""

    def run(*command: str | Path) -> str:
        return subprocess.run(command, input=TEXT, check=True, capture_output=True, encoding="utf-8").stdout

    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "f16.gguf")
        run(programs / "llama-quantize", "--allow-requantize", "--pure", model, copy, "F16")
        perplexity = [str(programs / "llama-perplexity"), "-c", "512", *flags, "--kl-divergence-base", f"{copy}.logits"]
        run(*perplexity, "-m", copy, "-f", "/dev/stdin")
        reports = [run(*launcher, *perplexity, "-m", model, "--kl-divergence") for launcher in launchers]
    return [float(re.findall(r"Mean\s+KLD:\s+(\S+)", report)[0]) for report in reports]


def compare_speeds(launchers: list[list[str]], programs: Path, model: str, flags: list[str], count: int) -> None:
    rounds = [[speeds(it, programs, model, flags) for it in launchers] for _ in range(count)]
    for place, name in enumerate(["pp512", "tg64"]):
        stock, ours = (statistics.median(each[side][place] for each in rounds) for side in (0, 1))
        ratios = sorted(of_ours[place] / of_stock[place] for of_stock, of_ours in rounds)
        summary = f"{statistics.median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"  {name}: stock {stock:.1f}, ours {ours:.1f} tokens/s; {summary}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder of llama-bench, -quantize and -perplexity")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--moe", default=str(ROOT / "target/release/moe"))
    parser.add_argument("--threads", default="2")
    parser.add_argument("--rounds", type=int, default=5, help="of timing; 0 leaves that out")
    parser.add_argument("--chunks", type=int, default=6, help="of 512 tokens, for the divergence; 0 leaves that out")
    arguments = parser.parse_args()
    launchers = [[], [arguments.moe, "exec"]]
    flags = ["-t", arguments.threads]

    for model in arguments.models:
        print(Path(model).name)
        if arguments.rounds:
            compare_speeds(launchers, arguments.programs, model, flags, arguments.rounds)
        if arguments.chunks:
            sides = [*launchers, ["env", "MOE_PRECISION=accurate", *launchers[1]]]
            found = divergences(sides, arguments.programs, model, [*flags, "--chunks", str(arguments.chunks)])
            print("  KL divergence: stock {:.4f}, fast {:.4f}, accurate {:.4f}".format(*found), flush=True)


if __name__ == "__main__":
    main()
