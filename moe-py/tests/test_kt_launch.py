"""How a host that imports `kt_kernel` comes to get ours."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import moe_cpu
import pytest
from sglang_host import wheel

SHIM = Path(moe_cpu.__file__).parent / "_shim"
# As SGLang does, it imports the kernels in a spawned worker, and takes an ImportError for their absence.
SERVER = """
import multiprocessing, sys

def work():
    from kt_kernel import KTMoEWrapper, generate_gpu_experts_masks
    try:
        from kt_kernel import kt_kernel_ext
    except ImportError:
        print("served by", KTMoEWrapper.__module__)

if "--help" in sys.argv:
    print("--kt-gpu-prefill-token-threshold")
elif __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
"""


@pytest.fixture
def site(tmp_path):
    folder = tmp_path / "site"
    (folder / "sglang").mkdir(parents=True)
    (folder / "sglang/__init__.py").write_text("__version__ = '0'")
    (folder / "sglang/launch_server.py").write_text(SERVER)
    return folder


@pytest.fixture
def moe(tmp_path):
    """The command as the wheel installs it."""
    if not (built := os.environ.get("MOE_COMMAND")):
        return Path(sys.executable).with_name("moe")
    (tmp_path / "bin").mkdir()
    shutil.copytree(SHIM, tmp_path / "lib/moe-kernels/python")
    (tmp_path / "lib/moe-kernels/libmoe_ggml.so").symlink_to(Path(built).with_name("libmoe_ggml.so"))
    return shutil.copy(built, tmp_path / "bin")


def install_kt_kernel(site):
    """The real package, without its compiled kernels. Importing it would fail."""
    files = wheel("kt_kernel")
    files.extractall(site, [it for it in files.namelist() if it.startswith("kt_kernel/") and it.endswith(".py")])


def run(site, *command):
    path = os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": path, "HOME": str(site.parent)}
    return subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def assert_served(done):
    assert done.returncode == 0 and "served by moe_cpu.kt" in done.stdout, done.stdout + done.stderr
    assert "never loaded" not in done.stderr


def test_moe_exec_reaches_worker_processes(site, moe):
    assert_served(run(site, moe, "exec", sys.executable, "-m", "sglang.launch_server"))


def test_kt_run_starts_a_server_on_our_kernels_beside_the_real_package(site, moe):
    install_kt_kernel(site)
    (site / "config.json").write_text("{}")
    kt = "from kt_kernel.cli.main import main; main()"
    (site.parent / ".ktransformers").mkdir()
    (site.parent / ".ktransformers/config.yaml").write_text("general: {_initialized: true}")
    assert_served(run(site, moe, "exec", sys.executable, "-c", kt, "run", site))


def test_install_reaches_worker_processes(site):
    server = "subprocess.run([sys.executable, '-m', 'sglang.launch_server'], check=True)"
    assert_served(run(site, sys.executable, "-c", f"import subprocess, sys, moe_cpu.kt as it; it.install(); {server}"))


def test_a_python_without_the_package_says_so(site, moe):
    (site / "moe_cpu.py").touch()
    done = run(site, moe, "exec", sys.executable, "-m", "sglang.launch_server")
    assert done.returncode and "cannot import moe_cpu.kt" in done.stderr
