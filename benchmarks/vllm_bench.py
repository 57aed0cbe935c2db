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

    def gibibytes(self) -> float:
        """The anonymous memory of all its processes."""
        total = 0
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.getpgid(int(folder.name)) == self._process.pid:
                    total += int((folder / "status").read_text().partition("RssAnon:")[2].split()[0])
        return total / 2**20


def compare(servers: dict[str, Server], rounds: int) -> None:
    scores, speeds = {}, {name: list[tuple[float, ...]]() for name in servers}
    for name, server in servers.items():
        with server.running():
            tokens = server.ask("/tokenize", prompt=TEXT.read_text())["tokens"][:SCORED]
            scores[name] = server.log_probabilities(tokens)
            server.seconds([tokens[:8]], 4)
    for _ in range(rounds):
        for name, server in servers.items():
            with server.running():
                speeds[name].append(server.speeds(tokens))

    print(f"{'':8} {'prompt':>15} {'decode':>15} {f'{CLIENTS} clients':>15} {'loss':>7} {'GiB':>6}")
    medians = {name: [statistics.median(it) for it in zip(*own, strict=True)] for name, own in speeds.items()}
    for name, server in servers.items():
        cells = [f"{own:.1f} ({own / base:.2f}x)" for own, base in zip(medians[name], medians["stock"], strict=True)]
        loss = -statistics.mean(scores[name])
        print(f"{name:8}", *(f"{it:>15}" for it in cells), f"{loss:7.3f} {server.gibibytes():6.2f}")
    differences = [ours - stock for ours, stock in zip(scores["moe_cpu"], scores["stock"], strict=True)]
    mean, size = statistics.mean(differences), statistics.mean(map(abs, differences))
    print(f"log-probabilities differ by {mean:+.4f} on average, and by {size:.4f} in size")
    if not abs(mean) <= 0.02:
        raise SystemExit("that is more than 0.02")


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
        compare(servers, arguments.rounds)


if __name__ == "__main__":
    main()
