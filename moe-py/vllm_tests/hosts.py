"""vLLM in this process, and as a server on loopback."""

import contextlib
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from models import PROMPTS, VOCABULARY
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

_SMALL = {"max_model_len": 256, "kv_cache_memory_bytes": 50_000_000, "max_num_batched_tokens": 256, "max_num_seqs": 8}


@contextlib.contextmanager
def engine(folder, **options):
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    try:
        yield LLM(str(folder), skip_tokenizer_init=True, **{"enforce_eager": True} | _SMALL | options)
    finally:
        gc.unfreeze()
        cleanup_dist_env_and_memory()


def scored(llm, **options):
    """The log-probability of each token of the prompts after the first."""
    from vllm import SamplingParams

    settings = SamplingParams(max_tokens=2, prompt_logprobs=0, temperature=0, detokenize=False)
    outputs = llm.generate([{"prompt_token_ids": it} for it in PROMPTS], settings, use_tqdm=False, **options)
    return [
        it[token].logprob
        for one in outputs
        for it, token in zip(one.prompt_logprobs[1:], one.prompt_token_ids[1:], strict=True)
    ]


def run(folder, **options):
    with engine(folder, **options) as llm:
        return scored(llm)


def python(script, **variables):
    return subprocess.run([sys.executable, "-c", script], env=os.environ | variables, capture_output=True, text=True)


def run_apart(folder, options=None, **variables):
    """As `run`, in a process with other settings. Also returns its log."""
    script = f"import sys; sys.path[0] = {str(Path(__file__).parent)!r}; import hosts\n"
    script += f"print(hosts.run({str(folder)!r}, **{options or {}}))"
    done = python(script, **variables)
    assert done.returncode == 0, done.stderr
    return json.loads(next(it for it in done.stdout.splitlines() if it.startswith("[-"))), done.stdout + done.stderr


def served(folder, *flags, **variables):
    """As `run`, through `vllm serve` and with all prompts at once. Also returns the server's log."""
    words = Tokenizer(WordLevel({f"w{at}": at for at in range(VOCABULARY)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "words")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, f"--tokenizer={folder / 'words'}"]
    command += ["--host=127.0.0.1", f"--port={port}", *flags]
    command += [f"--{key.replace('_', '-')}={value}" for key, value in _SMALL.items()]
    environment = (
        os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"} | variables
    )
    log = folder / "server.log"
    with log.open("w") as file:
        server = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
    try:
        _wait_for(server, port, log)
        with ThreadPoolExecutor(len(PROMPTS)) as pool:
            answers = pool.map(lambda prompt: _score(port, prompt), PROMPTS)
        return [it for answer in answers for it in answer], log.read_text()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def _open(port, path, body=None):
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", body, {"Content-Type": "application/json"})
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600)


def _wait_for(server, port, log):
    deadline = time.monotonic() + 1200
    while True:
        assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-8000:]
        with contextlib.suppress(urllib.error.URLError), _open(port, "/health"):
            return
        time.sleep(0.5)


def _score(port, prompt):
    body = {"prompt": prompt, "max_tokens": 8, "ignore_eos": True, "prompt_logprobs": 0, "temperature": 0}
    with _open(port, "/v1/completions", json.dumps(body).encode()) as response:
        answer = json.load(response)
    assert answer["usage"]["completion_tokens"] == 8
    scores = answer["choices"][0]["prompt_logprobs"]
    return [it[str(token)]["logprob"] for it, token in zip(scores[1:], prompt[1:], strict=True)]
