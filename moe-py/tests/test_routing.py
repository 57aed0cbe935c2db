"""A whole layer's routing as it is seen, given and counted, and the ways into `grouped_topk`."""

import numpy as np
import pytest
import torch
from moe_cpu import Layer, grouped_topk
from moe_cpu.kt import generate_gpu_experts_masks
from reference import checkpoint, error
from tiny import tiny


def test_routing_is_that_of_transformers_and_its_counts_make_masks(tmp_path):
    model, x = tiny("qwen3_moe"), torch.randn(2, 12, 64)
    model.save_pretrained(tmp_path)
    counts, expected_counts = torch.zeros(2, 8, dtype=torch.int64), []
    for index, block in enumerate(it.mlp for it in model.double().model.layers):
        layer = Layer.from_pretrained(tmp_path, index)
        assert (layer.num_experts, layer.top_k) == (8, 2)
        output, ids, weights = layer(x, return_routing=True, expert_counts=counts[index])
        _, their_weights, their_ids = block.gate(x.double().flatten(0, 1))
        assert ids.dtype == torch.int32 and torch.equal(ids.long(), their_ids.view(2, 12, 2))
        torch.testing.assert_close(weights, their_weights.view(2, 12, 2).float())
        assert torch.equal(layer(x, topk_ids=ids, topk_weights=weights, expert_counts=counts[index]), output)
        expected_counts.append(2 * their_ids.flatten().bincount(minlength=8))

        others, halves = (their_ids + 3) % 8, torch.full((24, 2), 0.5)
        expected = block.experts(x.double().flatten(0, 1), others, halves.double()).view_as(x)
        assert error(layer(x, topk_ids=others, topk_weights=halves.bfloat16()), expected) < 5e-3
    assert torch.equal(counts, torch.stack(expected_counts))
    masks = generate_gpu_experts_masks(counts, 3)
    assert masks.sum() == 3 and counts[masks].min() >= counts[~masks].max()


def test_numpy_and_empty_batches(tmp_path):
    checkpoint(tmp_path)
    layer, counts = Layer.from_pretrained(tmp_path, 0), np.zeros(7, np.int64)
    for tokens in 0, 3:
        output, ids, weights = layer(np.ones((tokens, 128), "f"), return_routing=True, expert_counts=counts)
        assert (ids.shape, ids.dtype, weights.dtype) == ((tokens, 2), np.int32, np.float32)
        assert np.array_equal(layer(np.ones((tokens, 128), "f"), topk_ids=ids, topk_weights=weights), output)
    assert sorted(counts) == [0, 0, 0, 0, 0, 3, 3]


def test_routing_that_does_not_fit_is_refused(tmp_path):
    checkpoint(tmp_path)
    layer, x = Layer.from_pretrained(tmp_path, 0), torch.ones(3, 128)
    ids, weights = torch.zeros(3, 2, dtype=torch.int64), torch.ones(3, 2)
    for keywords, kind, words in [
        ({"topk_ids": ids}, TypeError, "both of topk_ids and topk_weights"),
        ({"topk_ids": ids.T, "topk_weights": weights}, ValueError, r"topk_ids: expected shape \[3, 2\]"),
        ({"topk_ids": ids + 2**32, "topk_weights": weights}, ValueError, "topk_ids: expected -1 to 6"),
        ({"topk_ids": weights, "topk_weights": weights}, TypeError, "topk_ids: expected integers"),
        ({"expert_counts": torch.zeros(7)}, TypeError, "expert_counts: expected I64"),
        ({"expert_counts": torch.zeros(1, 7).long()}, ValueError, r"expert_counts: expected shape \[7\]"),
        ({"expert_counts": torch.zeros(7, 2).long()[:, 0]}, ValueError, "expert_counts: expected contiguous"),
        ({"expert_counts": x.view(torch.int64)[0, :7]}, ValueError, "memory of its own"),
    ]:
        with pytest.raises(kind, match=words):
            layer(x, **keywords)


def test_routing_in_a_compiled_graph(tmp_path):
    checkpoint(tmp_path)
    layer, x = Layer.from_pretrained(tmp_path, 0), torch.randn(2, 3, 128)

    def calls(counts, output):
        result, ids, weights = layer(x, return_routing=True)
        given = {"topk_ids": ids - 1, "topk_weights": weights}
        return result, ids, weights, layer(x, **given), layer(x, **given, expert_counts=counts, output=output), counts

    compiled = torch.compile(calls, fullgraph=True, backend="aot_eager")
    found, expected = (it(torch.ones(7, dtype=torch.int64), torch.empty(6, 128)) for it in (compiled, calls))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    with pytest.raises(ValueError, match=r"output: expected shape \[2, 3, 128\]"):
        torch.compile(layer, backend="aot_eager")(x, output=torch.empty(128, 6))


@pytest.mark.parametrize("tokens", [0, 1, 33, 700])
def test_grouped_topk_is_the_same_by_every_path_and_on_any_threads(tokens):
    logits, bias = torch.randn(tokens, 256), torch.nn.Parameter(torch.rand(256))
    rule = 8, True, 8, 4
    found = grouped_topk(torch.empty(tokens, 1), logits, *rule, bias, 2.5)
    general = grouped_topk(logits.numpy(), logits.numpy(), *rule, bias.detach().numpy(), np.float32(2.5))
    torch.testing.assert_close(found, tuple(map(torch.from_numpy, general)), atol=0, rtol=0)
    for token in range(0, tokens, 97):
        alone = grouped_topk(logits[token, None], logits[token, None], *rule, bias, torch.tensor(2.5))
        torch.testing.assert_close(alone, tuple(it[token, None] for it in found), atol=0, rtol=0)
    with pytest.raises(ValueError, match=rf"gating_output: expected shape \[{tokens + 1}, experts\]"):
        grouped_topk(torch.empty(tokens + 1, 1), logits, *rule)
