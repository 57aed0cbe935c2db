"""The kinds of case in the test suites of `xpu_fused_moe` and of IPEX's `grouped_topk`, at smaller sizes."""

import enum

import pytest
import torch
from moe_cpu import fused_moe, grouped_topk
from reference import ACTIVATIONS, error, mixture, quantized, routing

H, WIDTH = 256, 128


class Case:
    def __init__(self, kind="bf16", dtype=torch.bfloat16, tokens=4, experts=16, top_k=1, activation="silu", bias=False):
        rows = WIDTH if activation == "relu2_no_mul" else 2 * WIDTH
        self.x, (self.ids, self.mix), self.activation = (
            torch.randn(tokens, H).to(dtype),
            routing(tokens, experts, top_k),
            activation,
        )
        self.flags, self.tensors, values, biases = {} if kind == "bf16" else {f"is_{kind}": True}, [], [], []
        for shape in (experts, rows, H), (experts, H, WIDTH):
            plain = (torch.randn(shape) / 16).to(dtype)
            codes, scales, exact = (plain, None, plain) if kind == "bf16" else quantized(kind, shape)
            if kind not in ("int4", "mxfp4"):
                codes, scales = (
                    codes.mT.contiguous(),
                    scales.flatten() if kind == "fp8" else scales.mT if self.flags else None,
                )
            biases.append(torch.randn(shape[:2]).to(dtype) if bias else None)
            values.append(exact)
            self.tensors += [codes, scales, biases[-1]]
        halves = {"swigluoai": (slice(0, None, 2), slice(1, None, 2))}.get(
            activation, (slice(WIDTH), slice(-WIDTH, None))
        )
        self.values = [values[0][:, half] for half in halves] + values[1:]
        self.biases = [biases[0][:, half] if bias else None for half in halves] + biases[1:]

    def run(self, local=slice(None), activation=None, **options):
        tensors = [None if tensor is None else tensor[local] for tensor in self.tensors]
        counts = self.ids.shape[1], activation or self.activation, len(tensors[0])
        return fused_moe(self.x, *tensors, self.mix, self.ids, *counts, **self.flags | options)

    def expected(self, limit=None):
        return mixture(self.x, self.ids, self.mix, *self.values, self.activation, self.biases, limit)


KINDS = ["bf16", "fp8", "block_fp8", "int4", "mxfp4"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dtype", "tokens"), [(torch.float16, 1), (torch.bfloat16, 4), (torch.float16, 16), (torch.bfloat16, 8192)]
)
@pytest.mark.parametrize(("activation", "bias"), [("silu", False), ("situ", True)])
def test_formats(kind, dtype, tokens, activation, bias):
    case = Case(kind, dtype, tokens, activation=activation, bias=bias)
    before = case.tensors[0].view(torch.uint8).clone()
    found = case.run()
    assert found.dtype == dtype and error(found, case.expected()) < 5e-3
    assert torch.equal(case.tensors[0].view(torch.uint8), before)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("kind", ["bf16", "block_fp8", "mxfp4"])
def test_activations_with_sixteen_experts_a_token(kind, activation):
    case = Case(kind, experts=32, top_k=16, activation=activation, bias=True)
    assert error(case.run(), case.expected()) < 5e-3


@pytest.mark.parametrize("kind", KINDS)
def test_four_ranks_add_up(kind):
    case = Case(kind, torch.float32, 16, top_k=2)
    by_rank = sum(case.run(slice(4 * rank, 4 * rank + 4), ep_rank=rank, ep_size=4) for rank in range(4))
    maps = [
        torch.tensor([at // 4 if at % 4 == rank else -1 for at in range(16)], dtype=torch.int32) for rank in range(4)
    ]
    by_map = sum(case.run(slice(rank, None, 4), ep_rank=rank, ep_size=4, expert_map=maps[rank]) for rank in range(4))
    assert error(by_rank, case.expected()) < 5e-3 and error(by_map, case.expected()) < 5e-3


@pytest.mark.parametrize(("activation", "limit"), [("silu", 5), ("silu", 10), ("gelu", 5)])
def test_clamp_limit(activation, limit):
    case, output = Case(activation=activation), torch.empty(4, H)
    case.x *= 10
    assert case.run(gemm1_clamp_limit=limit, output=output) is output
    assert error(output, case.expected(limit)) < 5e-3 < error(output, case.expected())


def test_weights_are_not_cached():
    case = Case()
    first = case.run()
    case.tensors[3] *= 2
    assert torch.equal(case.run(), 2 * first)


def test_enum_members_and_refusals():
    case = Case(activation="gelu_tanh")
    for member in enum.Enum("Kind", {"OTHER": "gelu_tanh", "GELU_TANH": 3}):
        assert torch.equal(case.run(activation=member), case.run())
    with pytest.raises(ValueError, match="valid names"):
        case.run(activation="not_swigluoai")
    with pytest.raises(ValueError, match="MXFP8"):
        case.run(is_mxfp8=True)
    with pytest.raises(TypeError, match="w13: expected U8 or I8 with is_int4, found BF16"):
        case.run(is_int4=True)
    case.tensors[3] = case.tensors[3].mT
    with pytest.raises(ValueError, match=r"expected w13 \[E, H, 2I\] and w2 \[E, I, H\]"):
        case.run()
    case = Case("fp8")
    case.tensors[0] = case.tensors[0].view(torch.float8_e5m2)
    with pytest.raises(ValueError, match="e5m2"):
        case.run()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(
    ("experts", "groups", "top_k", "kept"),
    [
        (16, 4, 3, 2),
        (32, 4, 3, 2),
        (64, 1, 6, 1),
        (256, 8, 4, 8),
        (256, 8, 8, 4),
        (160, 8, 6, 3),
        (384, 1, 8, 1),
        (60, 1, 4, 1),
    ],
)
def test_grouped_topk(dtype, renormalize, experts, groups, top_k, kept):
    for tokens in (0, 1, 16):
        logits, bias = torch.randn(tokens, experts).to(dtype), torch.rand(experts) - 2
        ids, weights = grouped_topk(
            torch.empty(tokens, 1), logits, top_k, renormalize, groups, kept, bias, torch.tensor([2.5])
        )
        scores = logits.double().sigmoid()
        biased = (scores + bias).view(tokens, groups, experts // groups)
        losers = (
            biased.topk(2).values.sum(-1).argsort(descending=True)[:, kept:, None].expand(-1, -1, experts // groups)
        )
        best = biased.scatter(1, losers, -torch.inf).flatten(1).topk(top_k).indices
        expected = scores.gather(1, best)
        assert ids.dtype == torch.int32 and torch.equal(ids.long(), best)
        torch.testing.assert_close(
            weights, 2.5 * (expected / expected.sum(1, True) if renormalize else expected).float()
        )


def test_grouped_topk_refuses_impossible_groups():
    with pytest.raises(ValueError, match="divisor of 10"):
        grouped_topk(torch.empty(1), torch.zeros(1, 10), 2, True, 4, 2, torch.zeros(10), 1.0)
