"""`Experts` and `Layer`: tensors of each library, bad arguments, threads and forks."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from moe_cpu import Experts, Layer, Projection
from reference import checkpoint, error, mixture, routing, stored

SIZES = {"hidden_size": 64, "intermediate_size": 32, "top_k": 2}


@pytest.fixture
def weights():
    return {"gate": torch.randn(4, 32, 64) / 8, "up": torch.randn(4, 32, 64) / 8, "down": torch.randn(4, 64, 32) / 6}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("tokens", [0, 1, 50])
def test_torch_and_numpy_agree_with_the_reference(weights, dtype, tokens):
    experts, (ids, mix) = Experts(**weights, layout="ENK", **SIZES), routing(tokens, 4, 2)
    x = torch.randn(64, tokens).to(getattr(torch, dtype)).T
    found = experts(x, ids, mix)
    assert found.dtype == x.dtype and found.shape == x.shape
    assert tokens == 0 or error(found, mixture(x, ids, mix, **weights)) < 5e-3
    array = x.float().numpy().astype(getattr(ml_dtypes if dtype == "bfloat16" else np, dtype))[::-1]
    array.flags.writeable = False
    same = experts(array, ids.int().numpy()[::-1], mix.numpy()[::-1])
    assert same.dtype == array.dtype and np.array_equal(same[::-1].astype("float32"), found.float().numpy())


def test_layouts_maps_and_masks(weights):
    x, ids, mix = torch.randn(9, 64), *routing(9, 4, 2)
    gate, up, down = (tensor.mT.contiguous() for tensor in weights.values())
    both = torch.stack([gate, up], -1).flatten(2)
    experts = Experts(gate_up=both, down=down, layout="EKN", order="interleaved", expert_map=[2, 0, -1, 1], **SIZES)
    output = torch.empty(9, 64)
    assert experts(x, ids, mix, mask=torch.tensor([False, True, False, False]), output=output) is output
    assert error(output, mixture(x, torch.tensor([2, -1, -1, 1])[ids], mix, **weights)) < 5e-3


@pytest.mark.parametrize(
    ("kind", "packing"),
    [("awq", "awq-gemm"), ("gptq", "gptq-v1"), ("int4", "plain"), ("mxfp4", "plain"), ("block_fp8", "plain")],
)
def test_quantized_tensors(kind, packing):
    def projection(shape):
        tensors, values, _ = stored(kind, shape)
        weight, *others = (tensor[None] for tensor in tensors.values())
        extras = {"zeros": others[0] if len(others) == 2 else None, "block": (128, 128) if "fp8" in kind else None}
        return Projection(weight, scales=others[-1], packing=packing, **extras), values[None]

    (gate, up, down), values = zip(*map(projection, [(32, 64), (32, 64), (64, 32)]), strict=True)
    x, ids, mix = torch.randn(9, 64), torch.zeros(9, 2, dtype=torch.int32), torch.rand(9, 2)
    assert (
        error(Experts(gate=gate, up=up, down=down, layout="ENK", **SIZES)(x, ids, mix), mixture(x, ids, mix, *values))
        < 5e-3
    )


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"hidden_states": [[0.0] * 64]}, TypeError, "hidden_states: expected a tensor"),
        (
            {"hidden_states": torch.zeros(3, 64).double()},
            TypeError,
            "hidden_states: expected F32, BF16 or F16, found F64",
        ),
        ({"hidden_states": np.zeros((3, 64), "U1")}, TypeError, "hidden_states: expected a tensor that DLPack"),
        ({"hidden_states": torch.zeros(3, 64).to_sparse()}, TypeError, "hidden_states"),
        (
            {"hidden_states": torch.zeros(3, 63)},
            ValueError,
            r"hidden_states: expected shape \[tokens, 64\], found \[3, 63\]",
        ),
        ({"hidden_states": torch.zeros(3, 64, device="meta")}, ValueError, "hidden_states: expected a CPU tensor"),
        ({"topk_ids": torch.zeros(3, 2)}, TypeError, "topk_ids: expected integers, found F32"),
        ({"topk_ids": torch.full((3, 2), 2**32)}, ValueError, "topk_ids: expected -1 to 3, found 4294967296"),
        ({"topk_weights": torch.zeros(2, 3)}, ValueError, r"topk_weights: expected shape \[3, 2\]"),
        (
            {"output": torch.zeros(64, 3).T},
            ValueError,
            r"output: expected contiguous strides \[64, 1\], found \[1, 3\]",
        ),
        ({"output": np.frombuffer(bytes(768), "float32").reshape(3, 64)}, ValueError, "output: expected a writable"),
        (
            dict.fromkeys(["hidden_states", "output"], torch.zeros(3, 64)),
            ValueError,
            "output: expected memory of its own",
        ),
    ],
)
def test_bad_calls_name_the_argument(weights, change, kind, message):
    arguments = {
        "hidden_states": torch.zeros(3, 64),
        "topk_ids": torch.zeros(3, 2).long(),
        "topk_weights": torch.zeros(3, 2),
    }
    with pytest.raises(kind, match=message):
        Experts(**weights, layout="ENK", **SIZES)(**arguments | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layout": "EKN"}, r"gate: expected shape \[64, 32\] \(inputs, outputs\), found F32 \[32, 64\]"),
        ({"down": torch.zeros(3, 64, 32)}, "down: expected 4 experts"),
        ({"down": np.zeros((4, 64, 32), "float32")[::-1]}, "down: expected strides of 0 or more"),
        ({"activation": "not_swigluoai"}, "valid names"),
        ({"activation_parameters": {"limit": 3}}, "activation_parameters"),
        ({"top_k": -1}, "top_k"),
        ({"isa": "sse"}, "valid names"),
    ],
)
def test_bad_weights_and_options(weights, change, message):
    with pytest.raises(ValueError, match=message):
        Experts(**weights | SIZES | {"layout": "ENK"} | change)


def test_layer_options(tmp_path):
    checkpoint(tmp_path)
    x, options = torch.randn(2, 5, 128), {"quantize": "int8", "cache": tmp_path / "cache", "parts": 2, "threads": 3}
    exact, first, second = (
        Layer.from_pretrained(tmp_path, layer=0),
        *(Layer.from_pretrained(str(tmp_path), 0, **options) for _ in "12"),
    )
    assert second.cache_notes[0].startswith("cache hit") and torch.equal(first(x), second(x))
    # The peak of 128 normal values is about 2.7, so rounding errs by 2.7 / 128 / sqrt(12), less what the search saves.
    assert (
        0.005 < first.weight_error < 0.0062
        and first.nbytes < 0.7 * exact.nbytes
        and error(first(x), exact(x).double()) < 0.02
    )
    with pytest.warns(RuntimeWarning, match="cache not saved"):
        Layer.from_pretrained(tmp_path, 0, cache=tmp_path / "config.json")
    with pytest.raises(OSError, match="absent"):
        Layer.from_pretrained(tmp_path / "absent", 0)


def test_the_gil_is_released():
    experts = Experts(
        up=torch.ones(1, 1024, 1024),
        down=torch.ones(1, 1024, 1024),
        activation="relu2_no_mul",
        layout="ENK",
        hidden_size=1024,
        intermediate_size=1024,
        top_k=1,
        threads=1,
    )
    x, ids = np.ones((5000, 1024), "float32"), np.zeros((5000, 1), "int32")

    def sees_a_half_written_output():
        output, seen = np.zeros_like(x), set()
        thread = threading.Thread(target=experts, args=(x, ids, x[:, :1].copy()), kwargs={"output": output})
        thread.start()
        while thread.is_alive():
            seen.add((bool(output[0, 0]), bool(output[-1, -1])))
        return (True, False) in seen

    # On a busy machine this thread may get no CPU during one call.
    assert any(sees_a_half_written_output() for _ in range(100)), "Python never ran during a call"


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("threads", [None, 3])
def test_a_forked_child_works(weights, threads):
    experts = Experts(**weights, layout="ENK", **SIZES, threads=threads)
    arguments = [tensor.numpy() for tensor in (torch.randn(50, 64), *routing(50, 4, 2))]
    before = experts(*arguments)
    if (child := os.fork()) == 0:
        signal.alarm(600)
        os._exit(int(not np.array_equal(experts(*arguments), before)))
    assert os.waitpid(child, 0)[1] == 0


def test_with_torch_no_second_pool_is_started(tmp_path):
    checkpoint(tmp_path)
    script = f"""
import pathlib, torch, moe_cpu
moe_cpu.Layer.from_pretrained({str(tmp_path)!r}, 0)(torch.randn(99, 128))
assert not [name for name in pathlib.Path("/proc/self/task").glob("*/comm") if name.read_text().startswith("moe-")]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_numpy_example_never_imports_torch():
    example = Path(__file__).parents[2] / "examples/numpy_experts.py"
    script = f"import runpy, sys; runpy.run_path({str(example)!r}); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_example_at_the_root_of_the_crate():
    root = (Path(__file__).parents[1] / "src/lib.rs").read_text()
    example = root.split("```python")[1].split("```")[0].replace("//! ", "").replace("//!", "")
    exec(example, names := {})
    assert names["output"].shape == (1, 64)


def test_a_mistyped_relative_path_is_not_taken_for_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    (tmp_path / "models").mkdir()
    with pytest.raises(OSError, match="models/absent/config.json"):
        Layer.from_pretrained("models/absent", 0)
