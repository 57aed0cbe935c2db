"""Experts follow every change to their weights and their activation, in place and after `load`."""

import copy
import gc
import subprocess
import sys
import weakref

import moe_cpu
import moe_cpu.transformers
import pytest
import torch
import torch.nn.utils.prune
from reference import error, mixture, routing
from tiny import logits, tiny, usual_error

pytestmark = pytest.mark.filterwarnings("ignore:.*held as floats")


def fused_step(experts):
    for it in experts.parameters():
        it.grad = -it.clone()
    torch.optim.AdamW(experts.parameters(), lr=0.05, fused=True).step()


def new_parameter_twice(experts):
    """The second may get the address of the one that has run."""
    for factor in -1, 2:
        experts.down_proj = torch.nn.Parameter(experts.down_proj * factor)


def with_gaps(experts):
    experts.down_proj = torch.nn.Parameter(torch.stack([-experts.down_proj] * 2, -1)[..., 0])


def closure_that_changes(experts):
    function = [torch.nn.functional.silu]
    experts._apply_gate = lambda both: function[0](both.chunk(2, -1)[0]) * both.chunk(2, -1)[1]
    experts(torch.ones(1, 64), *routing(1, 8, 2))
    function[0] = torch.nn.functional.relu


CHANGES = {
    "in place": lambda it: it.down_proj.mul_(3),
    "one expert": lambda it: it.gate_up_proj[1::2, 5:].neg_(),
    "through data": lambda it: it.down_proj.data.mul_(3),
    "through NumPy": lambda it: it.down_proj.detach().numpy().fill(0.1),
    "new data": lambda it: setattr(it.gate_up_proj, "data", -it.gate_up_proj.data),
    "a fused optimizer": fused_step,
    "a new parameter": new_parameter_twice,
    "another orientation": lambda it: setattr(it.down_proj, "data", -it.down_proj.mT.contiguous().mT),
    "gaps": with_gaps,
    "loaded": lambda it: it.load_state_dict({name: value * 1.5 for name, value in it.state_dict().items()}),
    "pruned": lambda it: torch.nn.utils.prune.l1_unstructured(it, "down_proj", 0.9),
    "a new activation": lambda it: setattr(it, "act_fn", torch.nn.ReLU()),
    "a hook on the activation": lambda it: it.act_fn.register_forward_hook(lambda _, inputs, __: inputs[0].relu()),
    "a closure": closure_that_changes,
}


def ours(model, way, folder):
    if way == "load":
        model.save_pretrained(folder)
        return moe_cpu.transformers.load(folder, dtype=torch.float32)
    model = copy.deepcopy(model)
    model.set_experts_implementation("moe_cpu")
    return model


@pytest.mark.parametrize("way", ["in place", "load"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_a_call_takes_effect(change, way, tmp_path):
    stock = tiny("mixtral")
    # This is the one of transformers' own functions that asks `_apply_gate`.
    stock.set_experts_implementation("batched_mm")
    model = ours(stock, way, tmp_path)
    before, twin = logits(model), copy.deepcopy(model)
    for it in stock, model:
        CHANGES[change](it.model.layers[0].mlp.experts)
    assert usual_error(logits(model), logits(stock)) < 5e-3 < usual_error(before, logits(stock)) / 5
    assert torch.equal(logits(twin), before)


@pytest.mark.parametrize("way", ["in place", "load"])
@pytest.mark.parametrize(
    "change", [lambda it: setattr(it, "limit", 0.1), lambda it: it.gate_up_proj_bias[:, ::2].add_(1)]
)
def test_a_new_limit_or_bias_takes_effect_in_inference_mode(change, way, tmp_path):
    with torch.inference_mode():
        stock = tiny("gpt_oss")
        model = ours(stock, way, tmp_path)
        before = logits(model)
        for it in stock, model:
            change(it.model.layers[0].mlp.experts)
        assert usual_error(logits(model), logits(stock)) < 5e-3 < usual_error(before, logits(stock)) / 5


@pytest.mark.parametrize("kind", ["dbrx", "jetmoe", "switch_transformers", "llama4_text"])
def test_experts_without_the_common_interface_follow_a_write_too(kind, tmp_path):
    stock = tiny(kind)
    model = ours(stock, "load", tmp_path)
    before = logits(model)
    for name, parameter in model.named_parameters():
        if hasattr(getattr(parameter, "packed", None), "role") and parameter.packed.role.is_down:
            parameter.neg_(), stock.get_parameter(name).neg_()
    assert error(logits(model), logits(stock)) < 5e-3 < error(before, logits(stock)) / 5


@pytest.mark.parametrize("top_k", [1, 3])
def test_a_router_may_change_its_count_after_load(top_k, tmp_path):
    stock = tiny("mixtral")
    model = ours(stock, "load", tmp_path)
    for it in stock, model:
        it.model.layers[1].mlp.gate.top_k = top_k
    assert usual_error(logits(model), logits(stock)) < 5e-3


def test_an_unknown_gate_is_an_error():
    for model in tiny("mixtral", hidden_act="mish"), tiny("mixtral"):
        model.model.layers[1].mlp.experts._apply_gate = lambda both: (
            torch.nn.functional.silu(both[:, :32]) * both[:, 32:].clamp(-900, 900)
        )
        model.set_experts_implementation("moe_cpu")
        with pytest.raises(NotImplementedError, match="gate function of MixtralExperts"):
            logits(model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("is_contiguous", [False, True])
def test_fused_moe_reads_its_floats_afresh_in_each_call(dtype, is_contiguous):
    gate, up, down = (torch.randn(5, *shape).div(8).to(dtype) for shape in ((40, 72), (40, 72), (72, 40)))
    first, second = (it.mT.contiguous() if is_contiguous else it.mT for it in (torch.cat([gate, up], 1), down.clone()))
    x, (ids, weights) = torch.randn(9, 72), routing(9, 5, 2)
    for sign in 1, -1:
        found = moe_cpu.fused_moe(x, first, None, None, second, None, None, weights, ids, 2, "silu", 5)
        assert error(found, sign * mixture(x, ids, weights, gate, up, down)) < 1e-4
        second.data.neg_()


def test_experts_in_place_take_no_second_copy():
    script = """
import re, torch, moe_cpu.transformers
from tiny import logits, tiny
torch.set_grad_enabled(False)
model = tiny("qwen3_moe", hidden_size=512, moe_intermediate_size=512, num_experts=16, num_experts_per_tok=8)
held = lambda: int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
logits(model)
before = held()
model.set_experts_implementation("moe_cpu")
logits(model)
assert held() - before < 16, "the experts take 96 MiB, and %d more are held" % (held() - before)
"""
    subprocess.run([sys.executable, "-c", f"import sys; sys.path += {sys.path!r}\n{script}"], check=True)


def test_a_model_whose_hook_refers_to_it_is_still_collected():
    model = tiny("mixtral")
    model.set_experts_implementation("moe_cpu")
    experts = model.model.layers[0].mlp.experts
    experts.register_forward_hook(lambda *_, owner=model: None)
    logits(model)
    known = weakref.ref(experts)
    del model, experts
    gc.collect()
    assert known() is None
