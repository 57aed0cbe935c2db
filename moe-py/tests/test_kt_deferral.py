"""Deferred experts: a layer's lighter experts appear in the next layer's output."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from kt_reference import split_by_deferral
from moe_cpu.kt import KTMoEWrapper
from reference import checkpoint, error, mixture, routing

EXPERTS, TOP_K = 24, 4
MASK = torch.arange(EXPERTS) % 5 == 0


def stack(folder, deferred, indices=None):
    values = checkpoint(folder, experts=EXPERTS, layers=4)
    return _layers_in(folder, deferred, indices), values


def _layers_in(folder, deferred, indices=None):
    layers = []
    for index, most in zip(indices or range(4), deferred, strict=False):
        layers.append(KTMoEWrapper(index, EXPERTS, TOP_K, 128, 64, MASK, 2, 2, folder, 8, False, most, "BF16"))
        layers[-1].load_weights()
    return layers


def batches(layers, tokens, dtype=torch.bfloat16):
    # The heaviest expert is not always the first.
    order = torch.randperm(TOP_K)
    routings = [routing(tokens, EXPERTS, TOP_K) for _ in layers]
    return [(torch.randn(tokens, 128).to(dtype), ids[:, order], mix[:, order]) for ids, mix in routings]


def expected(layers, values, inputs):
    carried = 0
    for layer, (x, ids, mix) in zip(layers, inputs, strict=True):
        both = split_by_deferral(ids, mix, layer.max_deferred_experts_per_token)
        now, later = (mixture(x, it.masked_fill(MASK[ids], -1), mix, *values[layer.layer_idx]) for it in both)
        yield now + carried
        carried = later


def assert_close(found, wanted):
    for own, other in zip(found, wanted, strict=True):
        assert error(own, other) < 8e-3 if other.any() else not own.any()


@pytest.mark.parametrize("deferred", [(1, 1, 1, 0), (2, 0, 3, None), (4, 9, 2, 0)], ids=str)
def test_on_cpu_tensors(tmp_path, deferred):
    layers, values = stack(tmp_path, deferred)
    for tokens, dtype in (1, torch.bfloat16), (5, torch.float16), (3, torch.float32), (200, torch.bfloat16):
        inputs = batches(layers, tokens, dtype)
        found = [layer.forward(*batch, None) for layer, batch in zip(layers, inputs, strict=True)]
        assert_close(found, expected(layers, values, inputs))


def test_eagerly_and_in_graphs(tmp_path, stream):
    layers, values = stack(tmp_path, (2, 2, 3, 0))

    def run(inputs):
        outputs = [torch.empty_like(x) for x, *_ in inputs]
        for layer, batch, output in zip(layers, inputs, outputs, strict=True):
            stream.receive(layer.forward(*batch, 0), output)
        return outputs

    graphs = []
    for tokens in 1, 3:
        inputs = batches(layers, tokens)
        with stream.capture() as graph:
            graphs.append((graph, inputs, run(inputs)))
    for turn in range(20):
        graph, inputs, outputs = graphs[turn % 2]
        for batch, fresh in zip(inputs, batches(layers, len(outputs[0])), strict=True):
            torch._foreach_copy_(batch, fresh)
        stream.replay(graph)
        assert_close(outputs, expected(layers, values, inputs))
        inputs = batches(layers, 1 + turn % 7)
        outputs = run(inputs)
        stream.synchronize()
        assert_close(outputs, expected(layers, values, inputs))


def test_sums_pass_over_a_dense_layer_and_stay_in_their_model(tmp_path):
    (tmp_path / "other").mkdir()
    (layers, values), ((other,), of_other) = stack(tmp_path, (2, 0), (0, 2)), stack(tmp_path / "other", [0], [1])
    inputs, between = batches(layers, 2), batches([other], 2)
    first = layers[0].forward(*inputs[0], None)
    assert_close([other.forward(*between[0], None)], expected([other], of_other, between))
    assert_close([first, layers[1].forward(*inputs[1], None)], expected(layers, values, inputs))


def _loaded_again(layers, values, folder):
    return _layers_in(folder, (2, 2, 0))


def _from_tensors(layers, values, folder):
    result = [KTMoEWrapper(it.layer_idx, EXPERTS, TOP_K, 128, 64, MASK, 2, 2, "", 8, False, 2, "BF16") for it in layers]
    result[-1] = KTMoEWrapper(2, EXPERTS, TOP_K, 128, 64, MASK, 2, 2, "", 8, False, 0, "BF16")
    for layer, weights in zip(result, values, strict=False):
        layer.load_weights_from_tensors(*weights)
    return result


@pytest.mark.parametrize("make", [_loaded_again, _from_tensors, lambda layers, *_: copy.deepcopy(layers)])
def test_models_with_the_same_path_keep_their_sums_apart(tmp_path, make):
    layers, values = stack(tmp_path, (2, 2, 0))
    models = [make(layers, values, tmp_path) for _ in range(2)]
    inputs, found = [batches(layers, 3) for _ in models], [[], []]
    for index in range(3):
        for model, own, outputs in zip(models, inputs, found, strict=True):
            outputs.append(model[index].forward(*own[index], None))
    for own, outputs in zip(inputs, found, strict=True):
        assert_close(outputs, expected(layers, values, own))


def test_threads_that_share_a_model_keep_their_sums_apart(tmp_path):
    layers, values = stack(tmp_path, (2, 2, 0))
    inputs, found = [batches(layers, 3) for _ in range(2)], [[], []]
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for index, layer in enumerate(layers):
            for thread, own, outputs in zip((first, second), inputs, found, strict=True):
                outputs.append(thread.submit(layer.forward, *own[index], None).result())
    for own, outputs in zip(inputs, found, strict=True):
        assert_close(outputs, expected(layers, values, own))


def test_a_batch_of_another_length_gets_nan_and_releases_the_stream(tmp_path, stream):
    (first, second), values = stack(tmp_path, (3, 0))
    (one,), (two,) = batches([first], 1), batches([second], 2)
    one[1][:] = torch.arange(1, 5)
    with stream.capture() as graph:
        first.forward(*one, 0)
        output = second.forward(*two, 0)
    stream.replay(graph)
    assert output.isnan().all()
    with pytest.raises(ValueError, match="tokens: expected the 1 for which layer 0 deferred experts, found 2"):
        second.forward(*two, 0)
    output = second.forward(*two, 0)
    stream.synchronize()
    assert_close([output], expected([second], values, [two]))


def test_what_the_last_layer_defers_is_dropped_aloud(tmp_path):
    # The warning comes once in a process.
    script = f"""
from test_kt_deferral import *
layers, values = stack(Path({str(tmp_path)!r}), (2, 2))
for inputs in batches(layers, 3), batches(layers, 3):
    assert_close([it.forward(*batch, None) for it, batch in zip(layers, inputs)], expected(layers, values, inputs))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.returncode == 0 and "layer 1 deferred experts, but no later layer ran" in done.stderr, done.stderr
