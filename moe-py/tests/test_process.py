"""What a host's process does around us: OpenMP, forks, signals and warnings. Most need a process of their own."""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
import warnings

import moe_cpu
import numpy as np
import pytest
import torch
from reference import checkpoint

PRELUDE = """
import os, sys, threading
given = os.sched_getaffinity(0)
import torch
def tasks():
    return [int(task) for task in os.listdir("/proc/self/task")]
def layer(**options):
    import moe_cpu
    linear = moe_cpu.Linear(torch.ones(4096, 64), in_features=64, out_features=4096, **options)
    def call():
        assert abs(linear(torch.ones(8, 64))[7, 4095].item() - 64) < 0.3
    return call
"""


def run(script, **variables):
    """The limit only keeps a fault from hanging the test."""
    subprocess.run([sys.executable, "-c", PRELUDE + script], check=True, timeout=600, env=os.environ | variables)


def test_workers_are_not_left_on_the_cpu_that_openmp_has_bound_the_caller_to():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("it takes two CPUs")
    script = """
import time, moe_cpu
assert len(os.sched_getaffinity(0)) == 1
call = layer(threads=2)
def workers():
    return [task for task in tasks() if open(f"/proc/self/task/{task}/comm").read().startswith("moe-")]
while [os.sched_getaffinity(task) for task in workers()] != [given]:
    time.sleep(0.01)
call()
assert len(os.sched_getaffinity(0)) == 1
"""
    run(script, OMP_PROC_BIND="close", OMP_PLACES="threads")


def test_a_fresh_thread_follows_set_num_threads():
    script = """
torch.set_num_threads(1)
call, counts = layer(), []
def count_threads_around_a_call():
    import numpy, moe_cpu
    linear = moe_cpu.Linear(numpy.ones((4096, 64), "f"), in_features=64, out_features=4096)
    linear(numpy.ones((8, 64), "f"))
    counts.append(len(tasks()))
before = len(tasks())
thread = threading.Thread(target=count_threads_around_a_call)
thread.start()
thread.join()
assert counts == [before + 1], (before, counts)
"""
    run(script, OMP_NUM_THREADS="4", MKL_DYNAMIC="false")


def test_a_preloaded_openmp_runtime_is_the_one_that_runs(tmp_path):
    if not shutil.which("cc"):
        pytest.skip("it takes a C compiler")
    # It stands in for libiomp5: it counts its parallel regions, and runs each on the caller alone.
    (tmp_path / "runtime.c").write_text("""
int regions;
void GOMP_parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags) { regions++; body(data); }
int omp_get_thread_num(void) { return 0; }
int omp_get_num_threads(void) { return 1; }
""")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "runtime.so", "runtime.c"], cwd=tmp_path, check=True)
    script = """
import ctypes
torch.set_num_threads(2)
call, regions = layer(), ctypes.c_int.in_dll(ctypes.CDLL(None), "regions")
before = regions.value
call()
assert regions.value > before
"""
    run(script, LD_PRELOAD=str(tmp_path / "runtime.so"))


def test_a_forked_child_loads_and_runs_after_its_parent_has_used_openmp():
    script = """
import numpy, signal
torch.set_num_threads(2)
torch.ones(1 << 22).exp()
def in_child():
    import moe_cpu
    linear = moe_cpu.Linear(numpy.ones((4096, 1024), "f"), in_features=1024, out_features=4096)
    return int(abs(linear(numpy.ones((8, 1024), "f"))[7, 4095] - 1024) > 5)
for is_imported in False, True:
    if is_imported:
        layer()()
    if (child := os.fork()) == 0:
        signal.alarm(300)
        os._exit(in_child())
    assert os.waitpid(child, 0)[1] == 0
"""
    run(script)


@pytest.fixture
def on_alarm():
    """Has a handler run a millisecond after its last return, whenever Python is given the chance, until it raises."""

    def start(handler):
        # A timer that repeats would interrupt the handler with itself whenever that takes over a millisecond.
        def handle_and_restart(*_):
            handler()
            signal.setitimer(signal.ITIMER_REAL, 0.001)

        signal.signal(signal.SIGALRM, handle_and_restart)
        signal.setitimer(signal.ITIMER_REAL, 0.001)

    before = signal.getsignal(signal.SIGALRM)
    yield start
    # With the handler gone first, nothing can start the timer again.
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize("threads", [None, 2])
def test_a_signal_ends_a_long_call_and_its_handler_may_call_a_layer(on_alarm, threads):
    # It is a hundred chunks, on the slowest kernels.
    up, down = np.full((1, 256, 64), 1 / 64, "f"), np.full((1, 64, 256), 1 / 256, "f")
    sizes = {"hidden_size": 64, "intermediate_size": 256, "top_k": 4, "isa": "portable", "threads": threads}
    experts = moe_cpu.Experts(gate=up, up=up, down=down, layout="ENK", **sizes)
    x, ids, mix = np.ones((400_000, 64), "f"), np.zeros((400_000, 4), "i"), np.ones((400_000, 4), "f")
    output, inner = np.zeros_like(x), []

    def handler():
        if output[0, 0]:
            inner.append(experts(x[:1], ids[:1], mix[:1]))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        on_alarm(handler)
        experts(x, ids, mix, output=output)
    assert not output[-1].any() and inner[0] == pytest.approx(output[:1], rel=1e-4)


def test_a_wait_for_the_cache_warns_and_a_signal_ends_it(on_alarm, tmp_path):
    checkpoint(tmp_path)
    folder = tmp_path / "cache/_layer_0/_numa_0"
    folder.mkdir(parents=True)
    with open(folder / "experts.lock", "w") as lock, warnings.catch_warnings(record=True) as caught:
        fcntl.flock(lock, fcntl.LOCK_EX)
        warnings.simplefilter("always")

        def handler():
            if caught:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            on_alarm(handler)
            moe_cpu.Layer.from_pretrained(tmp_path, 0, cache=tmp_path / "cache", parts=1)
    assert [str(it.message).startswith("waiting") for it in caught] == [True]
    assert [path.name for path in folder.iterdir()] == ["experts.lock"]


def test_a_fall_back_is_a_warning_once():
    gains = torch.where(torch.arange(256) % 4 == 0, 1000.0, 1.0)
    linear = moe_cpu.Linear(torch.randn(64, 256) / gains, in_features=256, out_features=64)
    if linear.isa == "portable":
        pytest.skip("the portable kernels round nothing")
    with pytest.warns(RuntimeWarning, match="fell back to wider") as caught:
        for _ in range(3):
            linear(torch.randn(32, 256) * gains)
    assert len(caught) == 1


def test_the_check_of_memory_can_be_overridden():
    script = """
import moe_cpu, numpy, pytest, resource
resource.setrlimit(resource.RLIMIT_AS, (1 << 38, 1 << 38))
weight = numpy.broadcast_to(numpy.float32(1), (1 << 24, 1 << 14))
for message in "MOE_SKIP_MEMORY_CHECK=1", "cannot allocate":
    with pytest.raises(MemoryError, match=message):
        moe_cpu.Linear(weight, in_features=1 << 14, out_features=1 << 24)
    os.environ["MOE_SKIP_MEMORY_CHECK"] = "1"
"""
    run(script)


def test_a_handler_may_wait_for_a_thread_that_needs_the_same_pool():
    script = """
import faulthandler, moe_cpu, numpy as np, signal
faulthandler.dump_traceback_later(60, exit=True)
linear = moe_cpu.Linear(np.ones((4096, 4096), "f"), in_features=4096, out_features=4096, threads=2, isa="portable")
x, output, results = np.ones((4096, 4096), "f"), np.zeros((4096, 4096), "f"), []
def handler(*_):
    if not output.any():
        return signal.setitimer(signal.ITIMER_REAL, 0.01)
    other = threading.Thread(target=lambda: results.append(linear(x[:8])))
    other.start()
    other.join()
    raise KeyboardInterrupt
signal.signal(signal.SIGALRM, handler)
signal.setitimer(signal.ITIMER_REAL, 0.01)
try:
    linear(x, output=output)
except KeyboardInterrupt:
    pass
assert (results[0] == 4096).all() and not output.all()
"""
    run(script)


@pytest.mark.parametrize("name", ["x", "output"])
def test_a_handler_that_frees_a_tensor_of_the_call_ends_it(name):
    script = f"""
import moe_cpu, pytest, signal
linear = moe_cpu.Linear(torch.ones(4096, 4096), in_features=4096, out_features=4096, isa="portable")
x, output = torch.ones(4096, 4096), torch.zeros(4096, 4096)
def handler(*_):
    if output[0, 0]:
        {name}.untyped_storage().resize_(0)
    else:
        signal.setitimer(signal.ITIMER_REAL, 0.01)
signal.signal(signal.SIGALRM, handler)
signal.setitimer(signal.ITIMER_REAL, 0.01)
with pytest.raises(RuntimeError, match="{name}: its memory was replaced"):
    linear(x, output=output)
"""
    run(script)


def test_threads_that_take_turns_share_one_scratch_which_goes_with_the_layer():
    script = """
import moe_cpu, numpy as np
from concurrent.futures import ThreadPoolExecutor
mib = lambda: int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20
up, down = np.ones((8, 32, 2048), "f") / 2048, np.ones((8, 2048, 32), "f") / 32
experts = moe_cpu.Experts(gate=up, up=up, down=down, layout="ENK", hidden_size=2048, intermediate_size=32, top_k=8)
x, ids, mix = np.ones((1024, 2048), "f"), np.tile(np.arange(8), (1024, 1)), np.ones((1024, 8), "f")
output, turn, all_started = x.copy(), threading.Lock(), threading.Barrier(6)
def request(_):
    all_started.wait()
    with turn:
        experts(x, ids, mix, output=output)
before = mib()
experts(x, ids, mix, output=output)
of_one = mib() - before
with ThreadPoolExecutor(6) as pool:
    list(pool.map(request, range(6)))
    assert mib() - before < 1.5 * of_one and of_one > 32
    del experts
    assert mib() - before < 0.5 * of_one
"""
    run(script)
