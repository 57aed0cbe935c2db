"""kt-kernel's interface on CPU tensors, and the hand-off against a stand-in for the stream."""

import copy
import gc
import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from moe_cpu.kt import KTMoEWrapper, generate_gpu_experts_masks
from reference import checkpoint, error, mixture, routing
from safetensors.torch import load_file, save_file
from stand_in import StandIn

PLACES = torch.tensor([2, 0, 1, 6, 6, 3, 4])


def wrapper(folder, layer=0, mask=None, **options):
    return KTMoEWrapper(layer, 7, 2, 128, 64, mask, 2, 2, str(folder), 8, **{"method": "BF16"} | options)


def loaded(folder, layer=0, **options):
    result = wrapper(folder, layer, **options)
    result.load_weights(PLACES)
    return result


def expected(values, mask, x, ids, mix, **options):
    skipped = (ids < 0) | (ids >= 7) | mask[ids.clamp(0, 6)]
    return mixture(x, PLACES[ids.clamp(0, 6)].masked_fill(skipped, -1), mix, *values, **options)


def eventually(holds):
    """Wait for what another thread is bound to do. The limit only keeps a fault from hanging the test."""
    assert any(holds() or time.sleep(0.001) for _ in range(600_000))


def batch(tokens):
    return torch.randn(tokens, 128).bfloat16(), *routing(tokens, 7, 2)


@pytest.mark.parametrize(
    ("method", "kind", "budget"),
    [
        ("BF16", "bf16", 5e-3),
        ("FP8", "block_fp8", 5e-3),
        ("RAWINT4", "int4", 5e-3),
        ("GPTQ_INT4", "gptq", 5e-3),
        ("GPTQ_INT4", "gptq_sym", 5e-3),
        ("FP8_PERCHANNEL", "channel_fp8", 5e-3),
        ("AWQ", "awq", 5e-3),
        ("NVFP4", "nvfp4", 5e-3),
        ("MXFP8", "mxfp8", 5e-3),
    ]
    + [("MXFP4", "mxfp4", 5e-3), ("AMXINT8", "bf16", 2e-2), ("AMXINT4", "block_fp8", 0.2)],
)
def test_methods_with_a_map_a_changing_mask_and_skipped_ids(tmp_path, method, kind, budget):
    (values,), (x, ids, mix) = checkpoint(tmp_path, kind), batch(40)
    layer, ids[0], ids[1, 0] = loaded(tmp_path, method=method), -1, 7
    for mask in torch.arange(7) < 0, torch.arange(7) % 3 == 1:
        layer.gpu_experts_mask.copy_(mask)
        found = layer.forward(x, ids, mix, 0)
        assert (
            found.dtype == x.dtype and not found[0].any() and error(found, expected(values, mask, x, ids, mix)) < budget
        )


def test_threadpool_count_is_the_number_of_parts(tmp_path):
    checkpoint(tmp_path, "int4")
    loaded(tmp_path, method="RAWINT4", cache=tmp_path / "cache")
    assert sorted(part.name for part in (tmp_path / "cache/_layer_0").iterdir()) == ["_numa_0", "_numa_1"]


def test_tensors_clamps_and_absent_experts(tmp_path):
    (values,), (x, ids, mix), mask = checkpoint(tmp_path), batch(9), PLACES < 3
    layer = wrapper("", mask=mask, swiglu_limit=0.5, load_masked_experts=False)
    layer.load_weights_from_tensors(*(weights.bfloat16() for weights in values), PLACES)
    assert error(layer.forward(x, ids, mix, None), expected(values, mask, x, ids, mix, limit=0.5)) < 5e-3
    assert layer.nbytes == loaded(tmp_path).nbytes // 2
    layer.gpu_experts_mask[1] = False
    with pytest.raises(ValueError, match="expert 1 is unmasked"):
        layer.forward(x, ids, mix, None)


@pytest.mark.parametrize(
    "option",
    [
        {"method": "MOE_INT8"},
        {"mode": "sft"},
        {"lora_rank": 8},
        {"cpu_save": True},
    ],
)
def test_what_is_lacking_is_named(option):
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        wrapper("", **option)


def reconfigure(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_the_models_own_function_survives(tmp_path):
    (values,), (x, ids, mix), mask = checkpoint(tmp_path), batch(9), PLACES < 0
    x = x.float() * 4

    def check(want, **options):
        from_tensors = wrapper(tmp_path, **options)
        from_tensors.load_weights_from_tensors(*(weights.bfloat16() for weights in values), PLACES)
        for layer in loaded(tmp_path, **options), from_tensors:
            assert error(layer.forward(x, ids, mix, None), want) < 5e-3

    reconfigure(tmp_path, hidden_act="gelu")
    check(expected(values, mask, x, ids, mix, activation="gelu"))
    check(expected(values, mask, x, ids, mix, activation="gelu", limit=2), swiglu_limit=2)
    reconfigure(tmp_path, hidden_act="swigluoai")
    check(expected(values, mask, x, ids, mix, activation="swigluoai"), swiglu_limit=7)
    check(expected(values, mask, x, ids, mix, activation="swigluoai"), swiglu_alpha=1.702)
    # Llama-4 weighs each expert's input.
    reconfigure(tmp_path, model_type="llama4_text", hidden_act="silu", intermediate_size=64)
    ones = torch.ones(9, 1)
    check(sum(expected(values, mask, x * mix[:, [at]], ids[:, [at]], ones) for at in range(2)))


def test_an_unknown_family_takes_its_function_from_the_host_or_the_config(tmp_path):
    (values,), (x, ids, mix), mask = checkpoint(tmp_path), batch(9), PLACES < 0
    x = x.float() * 4

    def check(options, **function):
        found = loaded(tmp_path, **options).forward(x, ids, mix, None)
        assert error(found, expected(values, mask, x, ids, mix, **function)) < 5e-3

    reconfigure(tmp_path, model_type="unheard_of")
    with pytest.raises(ValueError, match="hidden_act: expected an activation or swiglu arguments"):
        loaded(tmp_path)
    check({"swiglu_alpha": 1.702, "swiglu_limit": 7}, activation="swigluoai")
    reconfigure(tmp_path, hidden_act="gelu")
    check({}, activation="gelu")
    reconfigure(tmp_path, hidden_act="silu", swiglu_limit=2)
    check({"swiglu_limit": 2}, limit=2)
    with pytest.raises(ValueError, match="swiglu_limit: expected swiglu arguments"):
        loaded(tmp_path)


def test_fused_tensors_of_an_unknown_family_must_show_their_orientation(tmp_path):
    ((gate, up, down),), (x, ids, mix) = checkpoint(tmp_path), batch(9)
    reconfigure(tmp_path, model_type="unheard_of", hidden_act="silu")

    def save(gate_up, down):
        tensors = {"decoder.blocks.0.ffn.experts.gate_up_proj": gate_up, "decoder.blocks.0.ffn.experts.down_proj": down}
        save_file({name: it.contiguous() for name, it in tensors.items()}, tmp_path / "model.safetensors")

    both = torch.cat([gate, up], 1)
    for tensors in (both, down), (both.mT, down.mT):
        save(*tensors)
        assert (
            error(loaded(tmp_path).forward(x, ids, mix, None), expected((gate, up, down), PLACES < 0, x, ids, mix))
            < 5e-3
        )
    square = {f"layers.0.moe.{name}_proj.weight": torch.ones(7, 64, 64) for name in ("gate", "up", "down")}
    save_file(square, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="gate_proj.weight: expected a shape that tells inputs from outputs"):
        KTMoEWrapper(0, 7, 2, 64, 64, None, 2, 2, str(tmp_path), 8, method="BF16").load_weights(PLACES)


def test_signed_nibbles_without_a_config_are_refused(tmp_path):
    checkpoint(tmp_path, "int4")
    reconfigure(tmp_path, quantization_config=None)
    tensors = load_file(tmp_path / "model.safetensors").items()
    renamed = {name.replace("_packed", ""): it.view(torch.int8) if "_packed" in name else it for name, it in tensors}
    save_file(renamed, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="gate_proj.weight: layout: expected a quantization_config"):
        loaded(tmp_path, method="RAWINT4")


def test_an_assignment_takes_effect_or_raises(tmp_path):
    values, (x, ids, mix), mask = checkpoint(tmp_path, layers=2), batch(9), PLACES < 0
    layer = wrapper("", method="FP8")
    layer.weight_path, layer.method = tmp_path, "BF16"
    for index in 1, 0:
        layer.layer_idx = index
        with pytest.raises(RuntimeError, match="load_weights first"):
            layer.forward(x, ids, mix, None)
        layer.load_weights(PLACES)
        layer.layer_idx, layer.hidden_size = index, 128
        assert error(layer.forward(x, ids, mix, None), expected(values[index], mask, x, ids, mix)) < 5e-3
    for name in "num_experts", "hidden_size", "swiglu_limit", "cpuinfer_threads", "precision", "isa", "nbytes":
        with pytest.raises(AttributeError, match=name):
            setattr(layer, name, 3)
    other = copy.deepcopy(layer)
    other.gpu_experts_mask = PLACES >= 0
    assert layer.forward(x, ids, mix, None).any() and not other.forward(x, ids, mix, None).any()


def test_misuse(tmp_path):
    checkpoint(tmp_path)
    with pytest.raises(ValueError, match="method: FP8 does not fit"):
        loaded(tmp_path, method="FP8")
    with pytest.raises(RuntimeError, match="load_weights first"):
        wrapper(tmp_path).forward(*batch(1), 0)
    with pytest.raises(ValueError, match="num_gpu_experts: expected at most 7, found 8"):
        wrapper(tmp_path, num_gpu_experts=8)
    with pytest.raises(ValueError, match="num_gpu_experts: expected the 3 of gpu_experts_mask, found 2"):
        wrapper(tmp_path, mask=PLACES < 3, num_gpu_experts=2)


def test_a_gpu_that_cannot_be_reached_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="cuda:7: PyTorch finds no NVIDIA GPU"):
        wrapper("")._link(torch.device("cuda:7"))
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(NotImplementedError, match="ROCm"):
        wrapper("")._link(torch.device("cuda:7"))


def test_masks_and_capture_sizes():
    frequencies = torch.tensor([[5.0, 1, 7], [6, 2, 0]])
    assert generate_gpu_experts_masks(frequencies, 2).tolist() == [[False, False, True], [True, False, False]]
    assert generate_gpu_experts_masks(frequencies, 99).all() and not generate_gpu_experts_masks(frequencies, -1).any()
    KTMoEWrapper.set_capture_batch_sizes([1, 4])
    assert KTMoEWrapper.get_capture_batch_sizes() == [1, 4]


def test_submit_returns_before_the_stream_runs(tmp_path, stream):
    (values,), inputs, gate = checkpoint(tmp_path), batch(5), threading.Event()
    layer = loaded(tmp_path)
    stream.enqueue(gate.wait)
    found = layer.forward(*inputs, 0)
    gate.set()
    stream.synchronize()
    assert error(found, expected(values, layer.gpu_experts_mask, *inputs)) < 5e-3


def test_graphs_outlive_their_layers_and_see_new_inputs_and_masks(tmp_path, stream):
    values, graphs = checkpoint(tmp_path, layers=2), []
    layers = [loaded(tmp_path, layer) for layer in range(2)]
    masks = [layer.gpu_experts_mask for layer in layers]
    for inputs in map(batch, (1, 3, 16)):
        with stream.capture() as graph:
            graphs.append((graph, inputs, [layer.forward(*inputs, 0) for layer in layers]))
    layers[0].forward(*batch(100), 0)
    del layers
    gc.collect()
    KTMoEWrapper.clear_buffer_cache()
    assert stream.freed == 2
    for turn in range(60):
        graph, inputs, outputs = graphs[turn % 3]
        for tensor, fresh in zip(inputs, batch(len(inputs[0])), strict=True):
            tensor.copy_(fresh)
        masks[turn % 2].copy_(torch.arange(7) == turn % 7)
        time.sleep(0.15 if turn == 30 else 0)  # The poller starts to nap.
        stream.replay(graph)
        assert all(error(outputs[at], expected(values[at], masks[at], *inputs)) < 8e-3 for at in range(2))


def test_a_failure_releases_the_stream_and_is_raised_at_the_next_call(tmp_path, stream):
    checkpoint(tmp_path)
    layer, inputs = loaded(tmp_path, mask=PLACES == 0, load_masked_experts=False), batch(2)
    with stream.capture() as graph:
        output = layer.forward(*inputs, 0)
    layer.gpu_experts_mask[1] = False
    stream.replay(graph)
    layer.gpu_experts_mask[1] = True
    assert output.isnan().all()
    with pytest.raises(ValueError, match="expert 1 is unmasked"):
        layer.forward(*inputs, 0)
    stream.replay(graph)
    assert output.isfinite().all()


def test_calls_allocate_no_more_and_an_idle_poller_sleeps(tmp_path, stream):
    checkpoint(tmp_path)
    layer, counts = loaded(tmp_path), []
    for _ in range(2):
        for tokens in range(1, 40):
            layer.forward(*batch(tokens), 0)
        counts.append(len(stream.memory))
    stream.synchronize()
    assert counts[0] == counts[1]
    tasks = Path("/proc/self/task")
    (poller,) = (task for task in tasks.iterdir() if (task / "comm").read_text() == "moe-poller\n")

    def naps():
        return int((poller / "status").read_text().split("voluntary_ctxt_switches:")[1].split()[0])

    # A poller that spins or yields never gives up its CPU of its own accord.
    before = naps()
    eventually(lambda: naps() > before + 20)


def test_changed_attributes_cannot_shrink_the_buffers(tmp_path, stream):
    (values,), (x, ids, mix) = checkpoint(tmp_path), batch(4)
    layer = loaded(tmp_path)
    vars(layer).update(num_experts_per_tok=1, hidden_size=64)
    with pytest.raises(ValueError, match=r"topk_ids: expected \[4, 2\]"):
        layer.forward(x, ids[:, :1], mix[:, :1], 0)
    with pytest.raises(ValueError, match=r"hidden_states: expected shape \[..., 128\]"):
        layer.forward(x[:, :64], ids, mix, 0)
    found = layer.forward(x, ids, mix, 0)
    stream.synchronize()
    assert error(found, expected(values, layer.gpu_experts_mask, x, ids, mix)) < 5e-3

    # The native side does not rely on those checks.
    with pytest.raises(ValueError, match="bytes of input and output"):
        layer._channels[stream].submit(x, ids[:, :1], mix[:, :1])
    vars(layer).update(num_experts=6)
    layer.gpu_experts_mask.resize_(6)
    with pytest.raises(ValueError, match="new experts: expected 7 ids"):
        layer.load_weights()


def test_a_closed_layer_never_serves_the_next_owner_of_its_flag(tmp_path):
    values, slow, quick = checkpoint(tmp_path, layers=2), StandIn(True), StandIn(True)
    busy, new, inputs, long_batch = loaded(tmp_path), loaded(tmp_path, 1), batch(1), batch(1 << 16)
    busy._link, new._link = (lambda device: slow), (lambda device: quick)
    old = loaded(tmp_path)
    old._link = new._link
    busy.forward(*inputs, 0)
    old.forward(*inputs, 0)
    slow.synchronize()
    flag = old._channels[quick]._flag

    # While the poller is inside a long batch, its list still has the old layer.
    busy.submit_forward(*long_batch, 0)
    written_first = busy._channels[slow]._pending[1].output[0]
    eventually(written_first.any)
    del old
    found = new.forward(*inputs, 0)
    assert new._channels[quick]._flag == flag
    quick.synchronize()
    assert error(found, expected(values[1], new.gpu_experts_mask, *inputs)) < 8e-3


def test_the_mask_outlives_whatever_is_done_to_its_tensor(tmp_path, stream):
    (values,), inputs, mask = checkpoint(tmp_path), batch(9), PLACES < 3
    layer = loaded(tmp_path, mask=mask)
    with stream.capture() as graph:
        output = layer.forward(*inputs, 0)
    with pytest.raises(RuntimeError, match="not resizable"):
        layer.gpu_experts_mask.untyped_storage().resize_(1 << 20)
    layer.gpu_experts_mask.share_memory_()
    # These would take the place of the old bytes, had those been freed.
    others = [torch.ones(7, dtype=torch.bool) for _ in range(1000)]
    stream.replay(graph)
    assert others and error(output, expected(values, mask, *inputs)) < 5e-3
    with pytest.raises(RuntimeError, match="gpu_experts_mask: its memory was replaced"):
        layer.forward(*inputs, 0)


def test_exit_with_work_in_flight(tmp_path):
    checkpoint(tmp_path)
    script = f"""
from test_kt import *
link = StandIn(True)
KTMoEWrapper._link = lambda self, device: link
layer, inputs = loaded({str(tmp_path)!r}), batch(2000)
gate = threading.Event()
link.enqueue(gate.wait)
for _ in range(200):
    layer.forward(*inputs, 0)
gate.set()
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, capture_output=True, timeout=1200)
    assert (done.returncode, done.stderr) == (0, b"")
