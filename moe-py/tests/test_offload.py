"""`load(device="cuda")`, with CPU tensors and a stand-in for the GPU's stream."""

import copy
import gc
import itertools
import json
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from moe_cpu import _native
from moe_cpu._arrays import borrow
from moe_cpu._checkpoints import open_checkpoint
from moe_cpu._options import Options
from moe_cpu._spec import Spec
from moe_cpu.transformers import _gpu_weights, _offload, load
from moe_cpu.transformers._modules import PackedModule
from reference import checkpoint, error
from safetensors.torch import load_file, save_file
from stand_in import InStep
from tiny import TOKENS, logits, tiny, usual_error

GIB = 2**30


@pytest.fixture(autouse=True)
def link(monkeypatch):
    # A copy holds three of the tiny experts.
    monkeypatch.setattr(_gpu_weights, "_COPY_BYTES", 80_000)
    link = InStep()
    link.handed_off = 0
    write = link.write

    def counting(flag, value):
        link.handed_off += 1
        write(flag, value)

    link.write = counting
    monkeypatch.setattr(_offload, "link_to", lambda device: link)
    return link


def calls(model):
    return list(dict.fromkeys(it.layer.call for it in model.modules() if isinstance(it, PackedModule)))


def offloaded(folder, **options):
    return load(folder, **{"device": "cuda", "dtype": torch.float32, "isa": "portable"} | options)


# Between them: biases, interleaved and transposed weights, clamps, no gate, a weighted input, ids past the experts,
# a norm after each expert, and experts that two modules share.
@pytest.mark.parametrize(
    "family", "qwen3_moe gpt_oss deepseek_v4 nemotron_h llama4_text longcat_flash muse_spark diffusion_gemma".split()
)
def test_each_side_gives_the_models_own_logits(family, tmp_path, link):
    original = tiny(family)
    original.save_pretrained(tmp_path)
    expected = logits(original)
    for size, from_tokens in itertools.product((0, 100_000 / GIB, 1), (0, 24)):
        before, model = link.handed_off, offloaded(tmp_path, gpu_experts_gib=size, gpu_prompt_tokens=from_tokens)
        assert usual_error(logits(model), expected) < 1e-4, (size, from_tokens)
        assert (link.handed_off > before) == (size < 1 and not from_tokens)
        assert usual_error(logits(model, TOKENS[:1, :1]), logits(original, TOKENS[:1, :1])) < 1e-4
        assert any(it.kept for it in calls(model)) == (size > 0)


@pytest.mark.parametrize("family", ["dbrx", "jetmoe", "switch_transformers"])
def test_older_experts_stay_with_the_cpu(family, tmp_path, link):
    original = tiny(family)
    original.save_pretrained(tmp_path)
    assert usual_error(logits(offloaded(tmp_path, gpu_prompt_tokens=1)), logits(original)) < 1e-4 and link.handed_off
    with pytest.raises(NotImplementedError, match="gpu_experts_gib: the experts of .* run only on the CPU"):
        offloaded(tmp_path, gpu_experts_gib=1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_as_many_experts_as_fit_are_kept_evenly(tmp_path, dtype):
    original = tiny("qwen3_moe", num_hidden_layers=3)
    original.save_pretrained(tmp_path)
    expert_bytes = 3 * 64 * 32 * 2
    model = offloaded(tmp_path, dtype=dtype, gpu_experts_gib=(8 * expert_bytes - 1) / GIB, gpu_prompt_tokens=20)
    assert [it.kept for it in calls(model)] == [2, 2, 3] and "3 on the GPU" in repr(model)
    assert usual_error(logits(copy.deepcopy(model)), logits(original)) < 6e-2
    assert model.generate(TOKENS, max_new_tokens=3, min_new_tokens=3).shape == (2, 15)


def test_nothing_of_the_experts_is_moved_to_the_device(tmp_path, monkeypatch):
    tiny("qwen3_moe").save_pretrained(tmp_path)
    moved = []
    monkeypatch.setattr(torch.nn.Module, "to", lambda model, device: moved.append(set(dict(model.named_parameters()))))
    monkeypatch.setattr(_gpu_weights.Conveyor, "bring", None)
    model = offloaded(tmp_path)
    assert moved[0] == {name for name, _ in model.named_parameters() if "experts" not in name}
    monkeypatch.undo()
    # Nor does any later move take them along.
    experts = model.model.layers[0].mlp.experts
    experts._apply(
        lambda it: SimpleNamespace(is_floating_point=lambda: True, is_cpu=False, is_meta=False, dtype=it.dtype)
    )
    assert experts.layer.call.kept == 0 and experts.down_proj.is_cpu


def scatter_groups(folder):
    """Gives a GPTQ checkpoint an activation order. Returns what that does to a projection's weights."""
    tensors = {name: it.clone() for name, it in load_file(folder / "model.safetensors").items()}
    orders = {columns: torch.randperm(columns) // 32 for columns in (1088, 96)}
    for name in [name for name in tensors if name.endswith("qweight")]:
        tensors[name.replace("qweight", "g_idx")] = orders[8 * len(tensors[name])].int()
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["desc_act"] = True
    (folder / "config.json").write_text(json.dumps(config))

    def reordered(name, weights):
        scales = tensors[f"model.layers.0.mlp.experts.1.{name}_proj.scales"].float().T
        return weights / scales.repeat_interleave(32, 1) * scales[:, orders[weights.shape[1]]]

    return reordered


@pytest.mark.parametrize("kind", "bf16 block_fp8 int4 awq gptq gptq8 mxfp4 nvfp4 mxfp8 quantized".split())
def test_weights_of_any_format_are_sent_as_their_values(kind, tmp_path):
    (stacks,) = checkpoint(tmp_path, "bf16" if kind == "quantized" else kind, 2, hidden=1088, width=96)
    values = {name: it[1] for name, it in zip(("gate", "up", "down"), stacks, strict=True)}
    if kind == "gptq":
        reordered = scatter_groups(tmp_path)
        values = {name: reordered(name, it) for name, it in values.items()}
    chosen = Options(parts=2, quantize="int8" if kind == "quantized" else None).resolve()
    native = open_checkpoint(tmp_path).experts(Spec(2, 1088, 96), chosen)
    for dtype in torch.float32, torch.bfloat16:
        readers, down = torch.full((192, 1088), torch.nan, dtype=dtype), torch.full((1088, 96), torch.nan, dtype=dtype)
        native.decode(1, False, borrow("readers", readers))
        native.decode(1, True, borrow("down", down))
        for found, expected in zip((*readers.chunk(2), down), values.values(), strict=True):
            assert error(found, expected.to(dtype).double()) < {"quantized": 1e-2, "nvfp4": 1e-4}.get(kind, 1e-7)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text", "longcat_flash"])
@pytest.mark.parametrize("size", [0, 100_000 / GIB])
def test_a_divided_prompt_gives_the_models_own_logits(family, size, tmp_path):
    original = tiny(family)
    original.save_pretrained(tmp_path)
    model, divisions = offloaded(tmp_path, gpu_experts_gib=size), []
    gpu, halves = calls(model)[0]._gpu, _native.Divider(0.5)
    gpu.least_divided_tokens = 2
    gpu.planner.divider = Mock(wraps=halves, learn=lambda division, *_: divisions.append(division))
    assert usual_error(logits(model), logits(original)) < 1e-4
    assert any(it.of_gpu and it.has_cpu_share for it in divisions)


def test_only_long_prompts_are_divided_by_default(tmp_path):
    original = tiny("qwen3_moe")
    original.save_pretrained(tmp_path)
    model = offloaded(tmp_path)
    gpu = calls(model)[0]._gpu
    divider = gpu.planner.divider = Mock(wraps=gpu.planner.divider)
    for length, is_divided in (128, False), (129, True):
        tokens = 1 + torch.arange(length)[None] % 50
        assert usual_error(logits(model, tokens), logits(original, tokens)) < 1e-4
        assert divider.divide.called == is_divided
    # The first layer's times were learned as the second began. A short batch then replaces the second layer's.
    logits(model)
    logits(model, tokens)
    assert divider.divide.call_count == 4 and divider.learn.call_count == 2
    for division, decoding, of_gpu, cpu, total in (it.args for it in divider.learn.call_args_list):
        assert decoding > 0 and 0 < of_gpu < total and (0 < cpu < total or not division.has_cpu_share)


@pytest.mark.parametrize("even", [30, 300, 3000])
def test_an_expert_comes_to_go_to_the_gpu_if_that_is_faster_even_after_a_slow_start(even):
    """The times are made up: the CPU takes a microsecond for each token, and sending an expert takes `even`."""
    divider, loads = _native.Divider(None), [round(1.1**it) for it in range(100)]
    for call in range(40):
        division = divider.divide(loads, 10 << 20, 1 << 10)
        cpu = sum(8 + load for expert, load in enumerate(loads) if expert not in division.of_gpu)
        sending = len(division.of_gpu) * even * 1e-6 + (call < 2)
        divider.learn(division, sending, sending, cpu * 1e-6, sending + cpu * 1e-6)
    assert abs(len(division.of_gpu) - sum(8 + load > even for load in loads)) <= 1


def test_misuse(tmp_path):
    tiny("qwen3_moe").save_pretrained(tmp_path)
    for arguments, message in [
        ({"device": "meta"}, "device: expected cpu or cuda"),
        ({"device": "cpu", "gpu_experts_gib": 1}, 'need device="cuda"'),
        ({"gpu_experts_gib": -1}, "gpu_experts_gib: expected a size"),
        ({"gpu_prompt_tokens": -1}, "gpu_prompt_tokens: expected a count"),
        ({"quantize_dense": "int8"}, "takes the dense layers"),
        ({"use_kernels": True}, "set_use_kernels"),
        ({"device_map": "auto"}, "takes the dense layers"),
    ]:
        with pytest.raises(ValueError, match=message):
            offloaded(tmp_path, **arguments)
    experts = offloaded(tmp_path).model.layers[0].mlp.experts
    ids, weights = torch.zeros(3, 2, dtype=torch.int64), torch.ones(3, 2)
    with pytest.raises(ValueError, match=r"hidden_states: expected \[3, 64\] on cpu, found \[3, 64\] on meta"):
        experts(torch.ones(3, 64, device="meta"), ids, weights)
    with torch.enable_grad():
        assert experts(torch.ones(3, 64, requires_grad=True), ids, weights).requires_grad
    assert experts(torch.ones(0, 64), ids[:0], weights[:0]).shape == (0, 64)


@pytest.mark.parametrize("is_capturing", [False, True])
def test_a_dropped_model_waits_for_the_gpu_unless_a_graph_is_being_captured(tmp_path, link, is_capturing):
    tiny("qwen3_moe").save_pretrained(tmp_path)
    model, waits = offloaded(tmp_path, gpu_prompt_tokens=2), []
    logits(model)
    link.is_capturing, link.synchronize = lambda: is_capturing, lambda: waits.append(1)
    del model
    gc.collect()
    assert (bool(waits), link.freed) == ((False, 0) if is_capturing else (True, 2))


def test_dividing_the_experts_is_refused_on_an_older_transformers(tmp_path, monkeypatch):
    tiny("qwen3_moe").save_pretrained(tmp_path)
    monkeypatch.setattr("moe_cpu.transformers._load.transformers.__version__", "5.17.0")
    with pytest.raises(RuntimeError, match=r"expected transformers 5\.27 or later, found 5\.17"):
        offloaded(tmp_path, gpu_experts_gib=1)
