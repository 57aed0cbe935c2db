"""Times grouped top-k beside the same rule in PyTorch: 256 experts, 8 groups of which 4 are kept, k = 8.

It needs moe_cpu and PyTorch. Both are called from Python, run on PyTorch's threads, and take turns.
"""

import itertools
import statistics
import timeit
from functools import partial

import moe_cpu
import torch


def in_pytorch(logits: torch.Tensor, bias: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scores = logits.sigmoid()
    biased = (scores + bias).view(-1, 8, 32)
    kept = biased.topk(2).values.sum(-1).topk(4, sorted=False).indices
    dropped = torch.ones(len(logits), 8, dtype=torch.bool).scatter_(1, kept, False)
    ids = biased.masked_fill(dropped[..., None], -torch.inf).flatten(1).topk(8).indices
    weights = scores.gather(1, ids)
    return ids, 2.5 * weights / (weights.sum(1, keepdim=True) + 1e-20)


torch.manual_seed(0)
for (tokens, calls), threads in itertools.product([(1, 200), (512, 10)], (1, 2)):
    torch.set_num_threads(threads)
    states, given, selection_bias = torch.empty(tokens, 7168), torch.randn(tokens, 256), torch.randn(256)
    ours = partial(moe_cpu.grouped_topk, states, given, 8, True, 8, 4, selection_bias, 2.5)
    theirs = partial(in_pytorch, given, selection_bias)
    torch.testing.assert_close(ours(), theirs(), check_dtype=False)
    rounds = [[1e6 * timeit.timeit(call, number=calls) / calls for call in (ours, theirs)] for _ in range(41)]
    own, other = (statistics.median(side) for side in zip(*rounds, strict=True))
    print(f"{tokens:3} tokens, {threads} threads: {own:.1f} us, PyTorch {other:.1f} us, {other / own:.1f}x")
