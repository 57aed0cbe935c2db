"""`cargo xtask test` runs these on a real llama.cpp, apart from PyTorch and its OpenMP runtime."""

import os

import host
import pytest

# The plug-in reads these once, and a machine's GPU would make it decline.
os.environ |= {"MOE_PRECISION": "accurate", "MOE_VERBOSE": "1", "GGML_DISABLE_VULKAN": "1"}


@pytest.fixture(scope="session")
def run_block(tmp_path_factory):
    """The program of `run_block.c`."""
    program = tmp_path_factory.mktemp("programs") / "run_block"
    return host.compile_c(host.TESTS / "run_block.c", program, "-lllama", "-lggml", "-lggml-base")
