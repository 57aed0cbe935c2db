"""Times what a call from Python costs, on layers so small that their arithmetic does not count.

It needs moe_cpu and PyTorch. Each figure is the least of seven rounds, with one token and warm caches.
"""

import timeit
from collections.abc import Callable

import moe_cpu
import moe_cpu._operators
import torch

torch.set_grad_enabled(False)
weight, x = torch.eye(32).bfloat16(), torch.randn(1, 32).bfloat16()
ids, weights = torch.tensor([[1, 2]]), torch.full((1, 2), 0.5).bfloat16()
stacked = weight.expand(8, 32, 32)
linear = moe_cpu.Linear(weight, in_features=32, out_features=32)
experts = moe_cpu.Experts(
    up=stacked, down=stacked, layout="ENK", hidden_size=32, intermediate_size=32, top_k=2, activation="relu_no_mul"
)
# As a compiled graph calls it.
operator, number = torch.ops.moe_cpu.linear.default, linear._call.number
calls: dict[str, tuple[Callable[[], object], torch.Tensor]] = {
    "F.linear": (lambda: torch.nn.functional.linear(x, weight), x),
    "Linear": (lambda: linear(x), x),
    "Linear, as an operator": (lambda: operator(number, x, 32, None), x),
    "Experts": (lambda: experts(x, ids, weights), x.relu()),
}
for name, (call, expected) in calls.items():
    torch.testing.assert_close(call(), expected)
    print(f"{name:23} {min(timeit.repeat(call, number=10_000, repeat=7)) * 100:5.1f} us")
