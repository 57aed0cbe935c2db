"""Times llama.cpp beside a GPU with its experts on the CPU, as it is and under `moe exec`, in turn.

python benchmarks/llama_gpu.py LLAMA_PREFIX MODEL.gguf [--load mmap] [--check] [--case "threads=6 tokens=1,512"]...

LLAMA_PREFIX has the `include` and `lib` of llama.cpp 1.0 or later. A case may also set `cache` in MiB and its CPU
`share`. A length of 1 is decoding. Each prompt is one batch.
"""

import argparse
import os
import shlex
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).parents[1]
# As many tokens as `llama_worker.c` saves the logits of.
DECODED_TOKENS = 32
LEAST_BATCH = 512
# Our logits may be so much further from the all-GPU run's than stock's are when it computes on the CPU.
MOST_ERROR_RATIO = 1.5
# After so long, the threads of the worker that has just run have stopped spinning.
PAUSE_SECONDS = 0.05


@dataclass(frozen=True)
class Case:
    threads: int = 14
    cache: int = 0
    share: float = 0
    tokens: tuple[int, ...] = (1, 32, 128, 512, 2048)

    @classmethod
    def parse(cls, text: str) -> "Case":
        given = dict(word.split("=") for word in text.split())
        tokens = tuple(map(int, given.pop("tokens").split(","))) if "tokens" in given else cls.tokens
        share = float(given.pop("share", cls.share))
        return cls(share=share, tokens=tokens, **{name: int(value) for name, value in given.items()})


class Worker(subprocess.Popen[str]):
    def __init__(self, command: list[str]) -> None:
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.context: tuple[object, ...] = ()

    def ask(self, *words: object) -> float:
        assert self.stdin and self.stdout
        print(*words, file=self.stdin, flush=True)
        if not (seconds := self.stdout.readline()):
            raise SystemExit(f"{self.args!r} has failed")
        return float(seconds)

    def start(self, case: Case, length: int, uploads: bool = True) -> None:
        context = case.threads, max(length, LEAST_BATCH), case.cache, case.share, int(uploads)
        if context == self.context:
            return
        self.context = context
        self.ask("context", *context)
        if case.cache:
            # Only short batches fill the cache.
            self.ask("run", 128, 8, 0)

    def speed(self, length: int, seed: int) -> float:
        tokens = DECODED_TOKENS if length == 1 else length
        time.sleep(PAUSE_SECONDS)
        return tokens / self.ask("run", tokens, length, seed)

    def logits(self, length: int) -> NDArray[np.float32]:
        with tempfile.NamedTemporaryFile() as file:
            self.ask("logits", max(length, DECODED_TOKENS // length * length), length, 1, file.name)
            return np.fromfile(file.name, np.float32)


def compare_speeds(workers: dict[str, Worker], length: int, rounds: int) -> None:
    """The first round only warms up."""
    speeds = [[it.speed(length, seed) for it in workers.values()] for seed in range(1, rounds + 2)][1:]
    for place, name in enumerate(workers):
        ratios = sorted(each[place] / each[0] for each in speeds)
        ratio = f", {statistics.median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f})" if place else ""
        print(
            f"  {length}, {name}: {statistics.median(each[place] for each in speeds):.1f} tokens/s{ratio}", flush=True
        )


def compare_logits(workers: dict[str, Worker], on_gpu: Worker, case: Case, length: int) -> None:
    on_gpu.start(Case(case.threads), length)
    workers["stock"].start(Case(case.threads), length, uploads=False)
    expected = on_gpu.logits(length)
    errors = {
        name: np.linalg.norm(it.logits(length) - expected) / np.linalg.norm(expected) for name, it in workers.items()
    }
    print(f"  {length}, error of the logits:", ", ".join(f"{name} {it:.4f}" for name, it in errors.items()), flush=True)
    if not all(it <= MOST_ERROR_RATIO * errors["stock"] for it in errors.values()):
        raise SystemExit(f"that is over {MOST_ERROR_RATIO} times the error of stock on the CPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("model")
    parser.add_argument("--moe", default=str(ROOT / "target/release/moe"))
    parser.add_argument("--load", default="none", help="llama.cpp's load mode: none pins the experts, mmap maps them")
    parser.add_argument("--case", type=Case.parse, action="append")
    parser.add_argument("--also", action="append", default=[], help="variables for one more run under moe exec")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--check", action="store_true", help="compares the first case's logits with an all-GPU run")
    given = parser.parse_args()
    with ExitStack() as stack:
        program = f"{stack.enter_context(tempfile.TemporaryDirectory())}/worker"
        lib = given.prefix.resolve() / "lib"
        flags = [f"-I{given.prefix}/include", f"-L{lib}", f"-Wl,-rpath,{lib}", "-Wno-deprecated-declarations"]
        source = Path(__file__).with_name("llama_worker.c")
        subprocess.run(["cc", "-O2", source, *flags, "-lllama", "-lggml", "-lggml-base", "-o", program], check=True)
        launchers = {"stock": [], "ours": [os.path.abspath(given.moe), "exec"]}
        launchers |= {it: ["env", *shlex.split(it), *launchers["ours"]] for it in given.also}
        command = [program, os.path.abspath(given.model), given.load]
        # A build that loads its backends as it runs looks for them in the working directory.
        os.chdir(lib)
        workers = {name: stack.enter_context(Worker([*it, *command, "1"])) for name, it in launchers.items()}
        on_gpu = stack.enter_context(Worker([*command, "0"])) if given.check else None
        for index, case in enumerate(given.case or [Case()]):
            print(case, flush=True)
            for length in case.tokens:
                for worker in workers.values():
                    worker.start(case, length)
                compare_speeds(workers, length, given.rounds)
                if on_gpu and index == 0:
                    compare_logits(workers, on_gpu, case, length)


if __name__ == "__main__":
    main()
