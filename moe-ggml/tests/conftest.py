"""`cargo xtask test` runs these on two real builds of llama.cpp, apart from PyTorch and its OpenMP runtime."""

import functools
import os
import sys

import host
import pytest

sys.path.append(str(host.TESTS.parents[1] / "benchmarks"))
# The plug-in reads these once.
os.environ |= {"MOE_PRECISION": host.PRECISION, "MOE_VERBOSE": "1", "GGML_DISABLE_VULKAN": "1"}


def program(name, tmp_path_factory):
    output = tmp_path_factory.mktemp("programs") / name
    return host.compile_c(host.TESTS / f"{name}.c", output, "-lllama", "-lggml", "-lggml-base")


@pytest.fixture(scope="session")
def run_block(tmp_path_factory):
    return program("run_block", tmp_path_factory)


@pytest.fixture(scope="session")
def run_model(tmp_path_factory):
    return program("run_model", tmp_path_factory)


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    """Gives the file of a tiny model, for the fields of `make_model.Model`."""
    from make_model import SHAPES, Model

    @functools.cache
    def write(as_f32=False, shape=SHAPES["tiny"], **fields):
        path = tmp_path_factory.mktemp("models") / "model.gguf"
        Model(shape, **fields).write(path, host.PREFIX / "lib/libggml-base.so", as_f32)
        return path

    return write
