"""Whole GGUF models under an unmodified libllama. The samples' outputs were computed in float64."""

import json
import re
import shutil
from pathlib import Path

import gguf
import host
import numpy as np
import pytest
from host import MOE, NAMES, PLUGIN, PREFIX, SAMPLES, counts, error
from safetensors.numpy import load_file

# What llama.cpp calls a block's input, where that is not `ffn_norm`.
INPUT_NODES = {"glm4moe": "post_attn_norm", "gpt-oss": "attn_post_norm"}
EXEC = [MOE, "exec"]

pytestmark = host.needs_samples


class Sample:
    def __init__(self, program, name="gguf-base-qwen3moe"):
        folder = SAMPLES / name
        files = sorted(folder.glob("*.gguf"))
        readers = [gguf.GGUFReader(file) for file in files]
        tensors = [tensor.name for reader in readers for tensor in reader.tensors]
        self.has_shared_expert = any("shexp" in name for name in tensors)
        self.expert_tensors = sum(name.endswith("_exps.weight") for name in tensors)
        self.blocks = sum(name.endswith("ffn_down_exps.weight") for name in tensors)
        self.model = files[0]
        self.hidden = load_file(folder / "io/input.safetensors")["hidden_states"]
        self.expected = load_file(folder / "io/expected.safetensors")["output"]

        layer = json.loads((folder / "io/case.json").read_text())["layer"]
        input_node = INPUT_NODES.get(readers[0].fields["general.architecture"].contents(), "ffn_norm")
        output_node = "ffn_out" if self.has_shared_expert else "ffn_moe_out"
        self.command = [program, self.model, f"{input_node}-{layer}", f"{output_node}-{layer}"]

    def run(self, launcher=EXEC, tokens=None, threads=2, more=(), **variables):
        """The error, and what was said."""
        hidden = self.hidden[:tokens]
        command = [*launcher, *self.command, len(hidden), threads, *more]
        output, said = host.run(command, hidden.tobytes(), **variables)
        return error(np.frombuffer(output, np.float32), self.expected[:tokens]), said

    def stock_error(self):
        found, said = self.run(launcher=[])
        assert "moe-ggml" not in said
        return found


@pytest.mark.parametrize("name", NAMES)
def test_a_sample_is_fused_and_within_the_budget(run_block, name):
    sample = Sample(run_block, name)
    found, said = sample.run()
    # A small shared expert stays with the host, which may round its activations to 8 bits.
    assert found <= (sample.stock_error() if sample.has_shared_expert else 5e-3)
    assert f"took {sample.expert_tensors} expert tensors" in said
    assert counts(said)._replace(dense_products=0) == (sample.blocks, 0, 0, 0)


@pytest.mark.parametrize("name", NAMES)
def test_with_every_dense_weight_each_sample_is_within_the_budget(run_block, name):
    found, said = Sample(run_block, name).run(MOE_DENSE="1")
    assert found <= 5e-3 and counts(said).dense_products > 0


@pytest.mark.parametrize("name", NAMES)
def test_looking_at_every_node_cuts_the_block_and_changes_nothing(run_block, name):
    sample = Sample(run_block, name)
    found, said = sample.run(more=["every-node"], MOE_DENSE="1")
    assert found <= 5e-3 and counts(said)[:2] == (0, sample.expert_tensors)


@pytest.mark.parametrize("tokens", [1, None])
@pytest.mark.parametrize("name", NAMES)
def test_the_default_is_fast_and_one_line(run_block, name, tokens):
    found, said = Sample(run_block, name).run(tokens=tokens, MOE_PRECISION="", MOE_VERBOSE="")
    [line] = [line for line in said.splitlines() if line.startswith(("moe-ggml", "warning"))]
    assert found <= (6e-2 if tokens == 1 else 2.5e-2)
    assert line.startswith("moe-ggml: took ") and "; fast, " in line


def test_dense_weights_can_be_left(run_block):
    found, said = Sample(run_block).run(MOE_DENSE="0")
    assert found <= 5e-3 and " 0 dense tensors" in said and counts(said).dense_products == 0


def test_codebooks_can_be_widened(run_block):
    sizes = []
    for setting in "01":
        found, said = Sample(run_block, "gguf-iq-qwen3moe").run(MOE_WIDEN_CODEBOOKS=setting)
        assert found <= 5e-3
        sizes.append(float(re.search(r"expert tensors \((\S+) KiB", said)[1]))
    assert sizes[0] < sizes[1]


def test_the_instruction_set_can_be_held(run_block):
    found, said = Sample(run_block).run(MOE_ISA="portable")
    assert found <= 5e-3 and "; accurate, portable, " in said


@pytest.mark.parametrize("threads", [1, 3])
def test_it_runs_on_the_hosts_threads_and_starts_none(run_block, threads):
    # Loading comes before the host gives its number, and takes OpenMP's threads for each core.
    variables = {"OMP_THREAD_LIMIT": str(threads), "MKL_NUM_THREADS": "1"}
    found, said = Sample(run_block).run(threads=threads, **variables)
    assert found <= 5e-3 and "on the host's OpenMP threads" in said
    assert int(re.search(r"Threads:\s*(\d+)", said)[1]) == threads


def test_the_plain_variable_is_enough(run_block):
    assert Sample(run_block).run(launcher=[], LD_PRELOAD=PLUGIN)[0] <= 5e-3


def test_a_plugin_may_have_spaces_in_its_path(run_block, tmp_path):
    folder = tmp_path / "my programs"
    folder.mkdir()
    assert Sample(run_block).run(MOE_GGML_PLUGIN=shutil.copy(PLUGIN, folder))[0] <= 5e-3


def preloaded(tmp_path, source):
    """A library that stands in for some of ggml's functions."""
    Path(tmp_path, "other.c").write_text(source)
    return str(host.compile_c(tmp_path / "other.c", tmp_path / "other.so", "-shared", "-fPIC"))


# It says how many threads the plug-in asks of OpenMP.
TEAMS = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
void GOMP_parallel(void *work, void *data, unsigned threads, unsigned flags) {
    Dl_info caller;
    if (dladdr(work, &caller) && strstr(caller.dli_fname, "libmoe_ggml")) fprintf(stderr, "team of %u;", threads);
    ((__typeof__(GOMP_parallel) *)dlsym(RTLD_NEXT, "GOMP_parallel"))(work, data, threads, flags);
}
"""


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_it_follows_the_hosts_number_of_threads(run_block, tmp_path, threads):
    found, said = Sample(run_block).run(threads=threads, LD_PRELOAD=preloaded(tmp_path, TEAMS))
    _, after_loading = said.split("moe-ggml: took")
    teams = {int(size) for size in re.findall(r"team of (\d+);", after_loading)}
    assert found <= 5e-3 and teams | {1} == {1, threads}


def version(text):
    return f'const char *ggml_version(void) {{ return "{text}"; }}'


OTHER_HOSTS = {
    "older": (version("0.9.11"), "ggml's version: expected 0.11 to 0.25, found 0.9.11"),
    "newer": (version("0.26.0"), "found 0.26.0; MOE_NEWER_GGML=1"),
    "larger tensors": ("long ggml_tensor_overhead(void) { return 384; }", "a tensor's end: expected 336, found 352"),
}


@pytest.mark.parametrize(("source", "cause"), OTHER_HOSTS.values(), ids=OTHER_HOSTS)
def test_on_an_unknown_abi_the_host_runs_as_stock(run_block, tmp_path, source, cause):
    sample = Sample(run_block)
    found, said = sample.run(LD_PRELOAD=preloaded(tmp_path, source))
    assert found == sample.stock_error()
    assert said.count("declined") == 1 and cause in said and "never loaded" not in said


def test_a_newer_ggml_can_be_tried(run_block, tmp_path):
    newer = preloaded(tmp_path, version("0.26.0"))
    assert Sample(run_block).run(LD_PRELOAD=newer, MOE_NEWER_GGML="1")[0] <= 5e-3


@pytest.mark.parametrize(("name", "value"), [("MOE_PRECISION", "exact"), ("MOE_DENSE", "yes"), ("MOE_ISA", "neon")])
def test_a_wrong_setting_is_named_and_the_host_runs_as_stock(run_block, name, value):
    sample = Sample(run_block)
    found, said = sample.run(**{name: value})
    assert found == sample.stock_error()
    assert re.search(f"declined.*{name}.*{value}", said)


@pytest.mark.skipif(not (PREFIX / "bin/llama-bench").exists(), reason="this host has no llama-bench")
@pytest.mark.parametrize("launcher", [EXEC, ["env", f"GGML_BACKEND_PATH={PLUGIN}"]], ids=["exec", "variable"])
def test_a_hosts_stdout_stays_its_own(launcher):
    model = SAMPLES / "gguf-base-gpt-oss/model.gguf"
    # The prompt is several batches, of which all but the last give the last layer no tokens.
    flags = "-p 40 -b 16 -n 2 -r 1 -t 2 -o json".split()
    output, said = host.run([*launcher, PREFIX / "bin/llama-bench", "-m", model, *flags])
    assert len(json.loads(output)) == 2
    assert said.count("moe-ggml: took 6 expert tensors") == 1 and counts(said).blocks > 0
