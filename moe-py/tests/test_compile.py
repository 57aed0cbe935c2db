"""Every call under `torch.compile`, with no break in the graph.

The backend `aot_eager` traces all that Inductor would, and needs no C++ compiler. vLLM's tests use Inductor.
"""

import copy
import subprocess
import sys

import moe_cpu
import moe_cpu.transformers
import pytest
import torch
from reference import checkpoint, routing
from tiny import TOKENS, tiny


@pytest.fixture(autouse=True)
def no_graphs_yet():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def linear():
    return moe_cpu.Linear(torch.randn(40, 128), torch.randn(40), in_features=128, out_features=40)


def test_each_call_gives_its_eager_bits_at_any_length(tmp_path):
    gate, up, down = checkpoint(tmp_path)[0]
    experts = moe_cpu.Experts(gate=gate, up=up, down=down, layout="ENK", hidden_size=128, intermediate_size=64, top_k=2)
    layer, dense, mask = moe_cpu.Layer.from_pretrained(tmp_path, 0), linear(), torch.arange(7) == 3
    both = torch.cat([gate, up], 1).mT

    def calls(x, ids, weights, output):
        return [
            dense(x[None]),
            dense(x, output=output),
            layer(x),
            experts(x, ids, weights, mask=mask),
            *moe_cpu.grouped_topk(x, x[:, :16], 3, True, 4, 2, x[0, :16].float(), 2.5),
            moe_cpu.fused_moe(x, both, None, None, down.mT, None, None, weights, ids, 2, "silu", 7, 1, 2, None, None),
        ]

    function = compiled(calls, dynamic=True)
    for tokens in 5, 1, 23:
        ids, weights = routing(tokens, 7, 2)
        arguments = torch.randn(tokens, 128).bfloat16(), ids, weights
        output = torch.empty(tokens, 40)
        found, expected = function(*arguments, output), calls(*arguments, torch.empty(tokens, 40))
        torch.testing.assert_close([*found, output], [*expected, expected[1]], atol=0, rtol=0)


def test_one_graph_serves_any_layer_of_its_shape():
    graphs = []
    function = torch.compile(lambda layer, x: layer(x), fullgraph=True, backend=lambda it, _: graphs.append(it) or it)
    x = torch.randn(3, 128)
    for layer in linear(), linear():
        assert torch.equal(function(layer, x), layer(x))
    assert len(graphs) == 1 and "moe_cpu.linear" in graphs[0].code


def test_the_operators_pass_pytorchs_own_checks():
    from moe_cpu import _operators  # noqa: F401

    layer, x, operators = linear(), torch.randn(3, 128), torch.ops.moe_cpu
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(operators.linear, (layer._call.number, x, 40, torch.half), test_utils=checks)
    torch.library.opcheck(operators.grouped_topk, (x, 3, True, 4, 2, None, torch.ones(())), test_utils=checks)


def test_errors_and_gradients_are_still_refused():
    function = torch.compile(linear(), backend="aot_eager")
    with pytest.raises(ValueError, match=r"x: expected shape \[..., 128\]"):
        function(torch.ones(2, 64))
    with torch.enable_grad(), pytest.raises(RuntimeError, match="x needs gradients"):
        function(torch.ones(2, 128, requires_grad=True))


def logits(model):
    return model(input_ids=TOKENS, use_cache=False).logits


@pytest.mark.filterwarnings("error:.*held as floats")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_loaded_model_with_tied_embeddings(mode, tmp_path):
    tiny("qwen2_moe", tie_word_embeddings=True, num_hidden_layers=1).save_pretrained(tmp_path)
    model = moe_cpu.transformers.load(tmp_path, dense="moe_cpu")
    with mode():
        torch.testing.assert_close(compiled(logits)(model), logits(model), atol=0, rtol=0)


def test_a_graph_that_reads_a_weight_follows_its_changes(tmp_path):
    tiny("mixtral", num_hidden_layers=1).save_pretrained(tmp_path)
    head, x = moe_cpu.transformers.load(tmp_path, dtype=torch.float32, dense="moe_cpu").lm_head, torch.randn(2, 64)
    function = compiled(lambda: head(x) + head.weight.T[3:5])
    before = function()
    torch.testing.assert_close(before, head(x) + head.weight.T[3:5])
    with pytest.warns(RuntimeWarning, match="is written to"):
        head.weight.neg_()
    torch.testing.assert_close(function(), -before, atol=1e-3, rtol=0)


def test_the_experts_implementation_from_its_first_call():
    function = compiled(logits)
    for model in tiny("mixtral", num_hidden_layers=1), tiny("mixtral", num_hidden_layers=1):
        model.set_experts_implementation("moe_cpu")
        torch.testing.assert_close(function(model), logits(model))
    model.model.layers[0].mlp.experts.down_proj.mul_(3)
    torch.testing.assert_close(function(model), logits(model))


def test_a_layer_from_before_pytorch_was_imported():
    script = """
import moe_cpu, numpy as np
layer = moe_cpu.Linear(np.eye(32, dtype="float32"), in_features=32, out_features=32, threads=1)
import torch
x = torch.arange(32.0)
assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), x)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_dropped_layer_leaves_nothing_behind():
    from moe_cpu._tracing import CALLEES, SHORTCUTS

    layer = linear()
    number = int(layer._call.number)
    assert number in CALLEES and number in SHORTCUTS["linear"]
    del layer
    assert number not in CALLEES and number not in SHORTCUTS["linear"]


def test_an_exported_graph_never_calls_a_layer_of_another_process(tmp_path):
    start = """
import sys, torch, moe_cpu, moe_cpu._operators
layer = moe_cpu.Linear(torch.ones(32, 32), in_features=32, out_features=32)
class Model(torch.nn.Module):
    def forward(self, x):
        return layer(x)
x = torch.ones(1, 32)
"""
    save = """
torch.export.save(torch.export.export(Model(), (x,)), sys.argv[1])
assert torch.export.load(sys.argv[1]).module()(x)[0, 0] == 32
"""
    for script, status in (save, 0), ("torch.export.load(sys.argv[1]).module()(x)", 1):
        done = subprocess.run([sys.executable, "-c", start + script, tmp_path / "graph.pt2"], capture_output=True)
        assert done.returncode == status and (b"another process's" in done.stderr) == bool(status)


@pytest.mark.filterwarnings("ignore:.*held as floats")
def test_one_graph_serves_all_loaded_experts_and_follows_their_changes(tmp_path):
    tiny("gpt_oss").save_pretrained(tmp_path)
    model, graphs = moe_cpu.transformers.load(tmp_path, dtype=torch.float32), []
    function = torch.compile(
        lambda it, *batch: it(*batch), fullgraph=True, backend=lambda it, _: graphs.append(it) or it
    )
    batch = torch.randn(3, 64), *routing(3, 8, 2)
    for experts in (it.mlp.experts for it in copy.deepcopy(model).model.layers):
        before = function(experts, *batch)
        assert torch.equal(before, experts(*batch))
        experts.down_proj.neg_(), experts.down_proj_bias.neg_()
        torch.testing.assert_close(function(experts, *batch), -before, atol=1e-2, rtol=0)
    assert len(graphs) == 1
