"""These tests need vLLM, and the wheel with its entry point. `cargo xtask vllm` installs both and runs them."""

import logging
import os

import pytest

os.environ.update(
    MOE_VLLM="1",
    # On some CPUs the default would leave float dense layers to vLLM.
    MOE_DENSE="1",
    VLLM_TARGET_DEVICE="cpu",
    # Nothing leaves this machine.
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    HF_HUB_OFFLINE="1",
    # Models load one after another in this process, unless a test starts a server.
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
)


@pytest.fixture(autouse=True, scope="session")
def cache_of_its_own(tmp_path_factory):
    os.environ["VLLM_CACHE_ROOT"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def log():
    """A function that gives what the plug-in has logged."""
    logger, lines = logging.getLogger("vllm.moe_cpu"), []

    # vLLM drops all handlers as it sets up its logging, but no filter.
    def note(record):
        lines.append(record.getMessage())
        return True

    logger.addFilter(note)
    yield lambda: "\n".join(lines)
    logger.removeFilter(note)
