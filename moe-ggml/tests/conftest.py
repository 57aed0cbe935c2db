"""`cargo xtask test` runs these on two real builds of llama.cpp, apart from PyTorch and its OpenMP runtime."""

import functools
import os
import socket
import subprocess
import sys
import time

import host
import pytest

sys.path.append(str(host.TESTS.parents[1] / "benchmarks"))
# The plug-in reads these once.
os.environ |= {"MOE_PRECISION": host.PRECISION, "MOE_VERBOSE": "1", "MOE_GPU_SHARE": "0.5"}
os.environ |= host.SOFTWARE_VULKAN


def program(name, tmp_path_factory):
    output = tmp_path_factory.mktemp("programs") / name
    version = ["-DIS_LLAMA_1"] if host.IS_LLAMA_1 else []
    return host.compile_c(host.TESTS / f"{name}.c", output, *version, "-lllama", "-lggml", "-lggml-base")


@pytest.fixture(scope="session")
def run_block(tmp_path_factory):
    return program("run_block", tmp_path_factory)


@pytest.fixture(scope="session")
def run_model(tmp_path_factory):
    return program("run_model", tmp_path_factory)


@pytest.fixture(scope="session")
def rpc_server():
    """The address of a server that computes as stock, if this host has RPC."""
    if not (host.PREFIX / "lib/libggml-rpc.so").exists():
        yield None
        return
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    command = [sys.executable, host.TESTS / "rpc_server.py", host.PREFIX / "lib", "{}:{}".format(*address)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        while server.poll() is None:
            with socket.socket() as client:
                if not client.connect_ex(address):
                    break
            time.sleep(0.05)
        yield command[-1]
        server.kill()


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
