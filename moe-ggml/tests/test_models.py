"""Generated models under an unmodified libllama, against stock's logits for an F32 copy of their weights."""

import dataclasses
import json
import os
import re
import shutil
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import host
import numpy as np
import pytest
from host import EXEC, PLUGIN, PREFIX, Counts, counts
from make_model import SHAPES

PROMPT, LATER = 40, 8
BUDGET = 5e-3
LAYERS = SHAPES["tiny"].layers


@pytest.fixture
def run(run_model):
    def logits_and_words(model, launcher=EXEC, threads=2, **variables):
        # ggml keeps dense weights where it has AMX.
        variables = {"MOE_DENSE": "1"} | variables
        output, said = host.run([*launcher, run_model, model, PROMPT, LATER, threads], **variables)
        assert launcher or "LD_PRELOAD" in variables or "moe-ggml" not in said
        return np.frombuffer(output, np.float32).reshape(PROMPT + LATER, -1), said

    return logits_and_words


def errors(logits, expected):
    """In the prompt and after it. These are medians, since any rounding may change the experts of some token."""
    each = np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
    return np.array([np.median(each[:PROMPT]), np.median(each[PROMPT:])])


MODELS = {
    "Q4_K_M": {},
    "Q8_0 with a tied head": {"weights": "Q8_0", "has_tied_head": True},
    "Q4_0 with scaled experts": {"weights": "Q4_0", "has_scales": True},
    "BF16": {"weights": "BF16"},
}


@pytest.mark.parametrize("fields", MODELS.values(), ids=MODELS)
def test_both_precisions_are_right_and_run_every_product_in_few_calls(run, generated, fields):
    expected, _ = run(generated(as_f32=True, **fields), launcher=[])
    of_stock = errors(run(generated(**fields), launcher=[])[0], expected)
    # A layer has a block, one call for q, k and v, and one for attention's output. Then comes the head.
    each_graph = np.array([LAYERS, LAYERS, 0, 4 * LAYERS + 1, 2 * LAYERS + 1])
    for precision, most in [("accurate", BUDGET), ("fast", np.maximum(1.3 * of_stock, BUDGET))]:
        logits, said = run(generated(**fields), MOE_PRECISION=precision)
        assert (errors(logits, expected) <= most).all(), precision
        assert f"took {3 * LAYERS} expert tensors" in said and f" {4 * LAYERS + 1} dense tensors" in said
        assert counts(said) == Counts(*(1 + LATER) * each_graph) and host.matched_graphs(said) == 2


def test_the_default_is_fast_and_one_line(run, generated):
    _, said = run(generated(), MOE_PRECISION="", MOE_VERBOSE="", MOE_DENSE="")
    [line] = [line for line in said.splitlines() if line.startswith(("moe-ggml", "warning"))]
    assert line.startswith("moe-ggml: took ") and "; fast, " in line


def test_dense_weights_can_be_left(run, generated):
    _, said = run(generated(), MOE_DENSE="0")
    assert "dense tensors" not in said and counts(said).dense_products == 0


def test_the_instruction_set_can_be_held(run, generated):
    logits, said = run(generated(), MOE_ISA="portable")
    assert "; accurate, portable, " in said and (errors(logits, run(generated())[0]) <= BUDGET).all()


def status(said, name):
    return int(re.search(rf"^{name}:\s*(\d+)", said, re.MULTILINE)[1])


@pytest.mark.parametrize("threads", [1, 3])
def test_it_starts_no_thread(run, generated, threads):
    (_, ours), (_, stock) = run(generated(), threads=threads), run(generated(), launcher=[], threads=threads)
    assert status(ours, "Threads") <= status(stock, "Threads")


@pytest.mark.parametrize("precision", ["accurate", "fast"])
def test_neither_we_nor_the_host_copy_a_weight(run, generated, precision):
    # ggml repacks Q4_0 on any CPU with AVX2.
    models = [generated(weights="Q4_0", shape=dataclasses.replace(SHAPES["tiny"], experts=it)) for it in (8, 128)]
    small, large = (status(run(it, MOE_PRECISION=precision)[1], "RssAnon") << 10 for it in models)
    assert large - small <= 0.15 * (models[1].stat().st_size - models[0].stat().st_size)


def test_the_plain_variable_is_enough(run, generated):
    assert counts(run(generated(), launcher=[], LD_PRELOAD=PLUGIN)[1]).blocks > 0


def test_a_plugin_may_have_spaces_in_its_path(run, generated, tmp_path):
    folder = tmp_path / "my programs"
    folder.mkdir()
    assert counts(run(generated(), MOE_GGML_PLUGIN=shutil.copy(PLUGIN, folder))[1]).blocks > 0


def preloaded(tmp_path, source):
    """A library that stands in for some of ggml's functions."""
    (tmp_path / "other.c").write_text(source)
    return str(host.compile_c(tmp_path / "other.c", tmp_path / "other.so", "-shared", "-fPIC"))


def version(text):
    return f'const char *ggml_version(void) {{ return "{text}"; }}'


# The start-up trial's block is the only one of its size. Its GLU gets a parameter that we have never seen.
NEW_PARAMETER = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <ggml.h>
struct ggml_tensor *ggml_swiglu_split(struct ggml_context *context, struct ggml_tensor *a, struct ggml_tensor *b) {
    struct ggml_tensor *node = ((__typeof__(ggml_swiglu_split) *)dlsym(RTLD_NEXT, __func__))(context, a, b);
    node->op_params[9] = a->ne[0] == 64;
    return node;
}
"""
OTHER_HOSTS = {
    "older": (version("0.9.11"), "expected 0.11 or newer, found 0.9.11; update the host"),
    "larger tensors": ("long ggml_tensor_overhead(void) { return 384; }", "found 352; this ggml is newer"),
    "a failed trial": (NEW_PARAMETER, "a trial block of experts"),
}


@pytest.mark.parametrize(("source", "cause"), OTHER_HOSTS.values(), ids=OTHER_HOSTS)
def test_an_unknown_host_runs_as_stock_and_is_told_why(run, generated, tmp_path, source, cause):
    logits, said = run(generated(), LD_PRELOAD=preloaded(tmp_path, source))
    assert np.array_equal(logits, run(generated(), launcher=[])[0])
    assert said.count("declined") == 1 and cause in said and "never loaded" not in said


def test_a_later_version_with_the_same_layouts_runs(run, generated, tmp_path):
    assert counts(run(generated(), LD_PRELOAD=preloaded(tmp_path, version("2.7.0")))[1]).blocks > 0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MOE_PRECISION", "exact"),
        ("MOE_DENSE", "yes"),
        ("MOE_ISA", "neon"),
        ("MOE_GPU_SHARE", "1.5"),
        ("MOE_GPU_SHARE", "half"),
    ],
)
def test_a_wrong_setting_is_named_and_the_host_runs_as_stock(run, generated, name, value):
    logits, said = run(generated(), **{name: value})
    assert np.array_equal(logits, run(generated(), launcher=[])[0])
    assert re.search(f"declined.*{name}.*{value}", said)


def needs_program(name):
    return pytest.mark.skipif(not (PREFIX / "bin" / name).exists(), reason=f"this host has no {name}")


@needs_program("llama-bench")
@pytest.mark.parametrize("launcher", [EXEC, ["env", f"GGML_BACKEND_PATH={PLUGIN}"]], ids=["exec", "variable"])
def test_a_hosts_stdout_stays_its_own(generated, launcher):
    # The prompt is several batches, of which all but the last give the last layer no tokens.
    flags = "-p 40 -b 16 -n 2 -r 1 -t 2 -o json".split()
    output, said = host.run([*launcher, PREFIX / "bin/llama-bench", "-m", generated(), *flags])
    assert len(json.loads(output)) == 2
    assert said.count("moe-ggml: took 6 expert tensors") == 1 and counts(said).blocks > 0


@needs_program("llama-server")
def test_a_server_answers_chats_together_as_it_does_alone(generated, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def chat(text):
        # Single bytes would make no UTF-8.
        words_only = [[token, False] for token in range(259)]
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 4, "logit_bias": words_only}
        body = json.dumps(body | {"temperature": 0, "cache_prompt": False}).encode()
        with opener.open(f"http://127.0.0.1:{port}/v1/chat/completions", body, timeout=100) as answer:
            return json.load(answer)["choices"][0]["message"]["content"]

    def is_ready():
        try:
            return opener.open(f"http://127.0.0.1:{port}/health").status == 200
        except OSError:
            return False

    log = tmp_path / "log"
    command = [*EXEC, PREFIX / "bin/llama-server", "-m", generated(), *f"--port {port} -np 3 -c 768 -t 2".split()]
    with (
        log.open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | host.NO_VULKAN) as server,
    ):
        try:
            while not is_ready():
                assert server.poll() is None, log.read_text()
                time.sleep(0.05)
            questions = ["Who?", "Where, and why?", "What is the time on the moon?"]
            alone = list(map(chat, questions))
            assert all(alone) and list(ThreadPoolExecutor(3).map(chat, questions)) == alone
        finally:
            server.terminate()
    assert counts(log.read_text()).blocks > 0
