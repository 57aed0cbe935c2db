"""Times `vllm serve` with and without the plug-in, and compares their log-probabilities.

Both servers stay up on loopback and take turns, and the other is paused meanwhile. Further arguments go to both.
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

PROMPT, DECODE, CLIENTS, SCORED = 256, 64, 8, 512
TEXT = Path(__file__).parent.parent / "examples/sample.txt"
LOCAL = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
FLAGS = ["--host=127.0.0.1", "--max-model-len=1024", "--kv-cache-memory-bytes=300000000", "--no-enable-prefix-caching"]


class Server:
    def __init__(self, model: str, flags: list[str], has_plugin: bool, log: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        program = str(Path(sys.executable).with_name("vllm"))
        command = [program, "serve", model, f"--port={self._port}", *FLAGS, *flags]
        environment = os.environ | LOCAL | {"MOE_VLLM": str(int(has_plugin))}
        self._log = log
        with log.open("w") as file:
            self._process = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)

    def wait(self) -> None:
        while self._process.poll() is None:
            with contextlib.suppress(urllib.error.URLError):
                self.ask("/tokenize", prompt="")
                return self.signal(signal.SIGSTOP)
            time.sleep(1)
        raise SystemExit(self._log.read_text())

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.signal(signal.SIGCONT)
        yield
        self.signal(signal.SIGSTOP)

    def ask(self, path: str, **body: Any) -> Any:
        url, headers = f"http://127.0.0.1:{self._port}{path}", {"Content-Type": "application/json"}
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response)

    def seconds(self, prompts: list[list[int]], count: int) -> float:
        """To answer all prompts at once, each with `count` tokens."""

        def complete(prompt: list[int]) -> None:
            answer = self.ask("/v1/completions", prompt=prompt, max_tokens=count, ignore_eos=True, temperature=0)
            if answer["usage"]["completion_tokens"] != count:
                raise SystemExit(f"expected {count} tokens, found {answer}")

        start = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as pool:
            list(pool.map(complete, prompts))
        return time.perf_counter() - start

    def speeds(self, tokens: list[int]) -> tuple[float, float, float]:
        """Tokens a second: of a prompt, of one answer, and of several at once."""
        short = [tokens[8 * at : 8 * at + 8] for at in range(CLIENTS)]

        def decoding(prompts: list[list[int]], count: int) -> float:
            return len(prompts) * count / (self.seconds(prompts, count + 1) - self.seconds(prompts, 1))

        return PROMPT / self.seconds([tokens[:PROMPT]], 1), decoding(short[:1], DECODE), decoding(short, DECODE // 4)

    def log_probabilities(self, tokens: list[int]) -> list[float]:
        scores = self.ask("/v1/completions", prompt=tokens, max_tokens=1, prompt_logprobs=0)["choices"][0]
        return [it[str(token)]["logprob"] for it, token in zip(scores["prompt_logprobs"][1:], tokens[1:], strict=True)]

    def answer(self, prompt: list[int]) -> list[int]:
        greedy = {"max_tokens": DECODE, "ignore_eos": True, "temperature": 0, "return_token_ids": True}
        return list(self.ask("/v1/completions", prompt=prompt, **greedy)["choices"][0]["token_ids"])

    def gibibytes(self) -> float:
        """The anonymous memory of all its processes."""
        total = 0
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.getpgid(int(folder.name)) == self._process.pid:
                    total += int((folder / "status").read_text().partition("RssAnon:")[2].split()[0])
        return total / 2**20


def compare_speeds(servers: dict[str, Server], tokens: list[int], rounds: int) -> None:
    speeds = {name: list[tuple[float, ...]]() for name in servers}
    for _ in range(rounds):
        for name, server in servers.items():
            with server.running():
                speeds[name].append(server.speeds(tokens))
    print(f"{'tokens/s':8} {'prompt':>15} {'decode':>15} {f'{CLIENTS} clients':>15} {'GiB':>6}")
    medians = {name: [statistics.median(it) for it in zip(*own, strict=True)] for name, own in speeds.items()}
    for name, server in servers.items():
        cells = [f"{own:.1f} ({own / base:.2f}x)" for own, base in zip(medians[name], medians["stock"], strict=True)]
        print(f"{name:8}", *(f"{it:>15}" for it in cells), f"{server.gibibytes():6.2f}")


@torch.inference_mode()
def compare_scores(servers: dict[str, Server], tokens: list[int], model: str) -> bool:
    """Whether ours are within 0.02 of stock's in their mean, and in their distance from transformers' in F32."""
    exact = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with servers["stock"].running():
        answers = [prompt + servers["stock"].answer(prompt) for prompt in (tokens[:it] for it in (16, 48, 96, 160))]
    is_close = True
    print("log-probabilities  mean, ours - stock  |ours - stock|  |ours - F32|  |stock - F32|")
    for title, texts, count in ("a given text", [tokens], len(tokens) - 1), ("stock's answers", answers, DECODE):
        scores = []
        for server in servers.values():
            with server.running():
                scores.append(torch.tensor([it for text in texts for it in server.log_probabilities(text)[-count:]]))
        stock, ours = scores
        f32 = torch.cat([log_probabilities(exact, torch.tensor(text))[-count:] for text in texts])
        sizes = [float(it.abs().mean()) for it in (ours - stock, ours - f32, stock - f32)]
        print(f"{title:17} {(ours - stock).mean():+19.4f} {sizes[0]:15.4f} {sizes[1]:13.4f} {sizes[2]:14.4f}")
        is_close &= bool((ours - stock).mean().abs() <= 0.02) and sizes[1] <= sizes[2] + 0.02
    return is_close


def log_probabilities(model: Any, text: torch.Tensor) -> torch.Tensor:
    logits: torch.Tensor = model(text[None]).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, text[1:, None]).flatten()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--rounds", type=int, default=5)
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        servers = {}
        for name in ("stock", "moe_cpu"):
            servers[name] = Server(arguments.model, flags, name == "moe_cpu", Path(folder, name))
            stack.callback(servers[name].signal, signal.SIGKILL)
            servers[name].wait()
        with servers["stock"].running():
            tokens = servers["stock"].ask("/tokenize", prompt=TEXT.read_text())["tokens"][:SCORED]
        # This also warms both servers up.
        is_close = compare_scores(servers, tokens, arguments.model)
        compare_speeds(servers, tokens, arguments.rounds)
    if not is_close:
        raise SystemExit("the log-probabilities differ by more than 0.02")


if __name__ == "__main__":
    main()
