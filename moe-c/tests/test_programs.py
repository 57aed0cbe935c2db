"""Builds and runs the C examples and `checks.c`, against the library beside `MOE_COMMAND`."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "moe-ggml/tests"))
LIBRARIES = Path(os.environ["MOE_COMMAND"]).parent
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", f"-I{ROOT}/moe-c/include"]


def build(source, folder, *flags):
    program = folder / "program"
    link = [f"-L{LIBRARIES}", f"-Wl,-rpath,{LIBRARIES}", "-lmoe_c", "-lm"]
    subprocess.run(["cc", "-std=c99", *STRICT, *flags, ROOT / source, *link, "-o", program], check=True)
    return program


def test_the_header_is_also_cpp():
    subprocess.run(["c++", *STRICT, "-fsyntax-only", "-xc++", "-"], input=b"#include <moe.h>", check=True)


def test_the_checks_pass(tmp_path):
    done = subprocess.run([build("moe-c/tests/checks.c", tmp_path)], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_example_of_experts(tmp_path):
    output = subprocess.check_output([build("examples/c/experts.c", tmp_path, "-fopenmp")], text=True)
    assert float(output.split()[-1]) <= 5e-3


@pytest.mark.parametrize("name", ["deepseek2", "gpt-oss"])
def test_the_example_of_a_layer(tmp_path, name):
    from samples import Model

    model = Model(name)
    sample, layer, hidden, expected = model.save(tmp_path), model.LAYER, model.hidden, model.expected.ravel()
    program = build("examples/c/layer.c", tmp_path)
    output = subprocess.check_output([program, sample, str(layer)], input=hidden.tobytes())
    assert np.linalg.norm(np.frombuffer(output, np.float32) - expected) <= 5e-3 * np.linalg.norm(expected)

    done = subprocess.run([program, sample, "99"], capture_output=True, text=True)
    assert done.returncode == 1 and "99" in done.stderr
