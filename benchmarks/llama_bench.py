"""Times llama.cpp as it is and under `moe exec`, in turn, and compares their perplexities.

python benchmarks/llama_bench.py LLAMA_BIN MODEL.gguf...
"""

import argparse
import json
import re
import statistics
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Our own manual is English that no model has learnt by heart. With fewer chunks, chance outweighs the difference.
TEXT = "".join(page.read_text(encoding="utf-8") for page in sorted(ROOT.glob("docs/*.md")))
CHUNKS = 32


def speeds(launcher: list[str], programs: Path, model: str, flags: list[str]) -> list[float]:
    """Tokens a second in a prompt, and in decoding."""
    command = [*launcher, str(programs / "llama-bench"), "-m", model, "-p", "512", "-n", "64", "-r", "3", "-o", "json"]
    done = subprocess.run(command + flags, check=True, capture_output=True, text=True)
    if launcher and "moe-ggml: took" not in done.stderr:
        raise SystemExit(f"the plug-in did not run:\n{done.stderr}")
    return [statistics.median(test["samples_ts"]) for test in json.loads(done.stdout)]


def perplexity(launcher: list[str], programs: Path, model: str, flags: list[str]) -> float:
    command = [*launcher, str(programs / "llama-perplexity"), "-m", model, "-c", "512", "--chunks", str(CHUNKS)]
    command += [*flags, "-f", "/dev/stdin"]
    said = subprocess.run(command, input=TEXT, check=True, capture_output=True, encoding="utf-8").stderr
    return float(re.findall(r"Final estimate: PPL = (\S+)", said)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder of llama-bench and llama-perplexity")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--moe", default=str(ROOT / "target/release/moe"))
    parser.add_argument("--threads", default="2")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    launchers = [[], [arguments.moe, "exec"]]
    flags = ["-t", arguments.threads]

    for model in arguments.models:
        print(Path(model).name)
        rounds = [[speeds(it, arguments.programs, model, flags) for it in launchers] for _ in range(arguments.rounds)]
        for place, name in enumerate(["pp512", "tg64"]):
            stock, ours = (statistics.median(each[side][place] for each in rounds) for side in (0, 1))
            ratios = sorted(of_ours[place] / of_stock[place] for of_stock, of_ours in rounds)
            summary = f"{statistics.median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            print(f"  {name}: stock {stock:.1f}, ours {ours:.1f} tokens/s; {summary}", flush=True)
        stock, ours = (perplexity(it, arguments.programs, model, flags) for it in launchers)
        print(f"  perplexity: stock {stock:.4f}, ours {ours:.4f}; {ours / stock - 1:+.2%}", flush=True)


if __name__ == "__main__":
    main()
