"""What a layer's experts compute, for transformers' own products to run on the GPU."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ._form import form_of


@dataclass(frozen=True)
class Function:
    """What experts compute, on the outputs of gate followed by those of up."""

    activation: Callable[[torch.Tensor], torch.Tensor]
    width: int
    is_gated: bool
    has_bias: bool
    weighs_input: bool = False

    def expert_bytes(self, hidden: int, dtype: torch.dtype) -> int:
        return sum(map(math.prod, self.shapes(hidden))) * dtype.itemsize

    def shapes(self, hidden: int) -> list[tuple[int, ...]]:
        """Of one expert's gate with up, and down; then of any biases."""
        outputs = self.width * (1 + self.is_gated)
        return [(outputs, hidden), (hidden, self.width), *([(outputs,), (hidden,)] if self.has_bias else [])]

    def run(
        self, tensors: list[torch.Tensor], states: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """`tensors` have those shapes, for each of some experts. An id past the last adds nothing."""
        tokens, top_k = ids.shape
        if self.weighs_input:
            states = (states[:, None] * weights[..., None]).flatten(0, 1).to(states.dtype)
            ids, weights = ids.reshape(-1, 1), torch.ones_like(weights).reshape(-1, 1)
        first = "gate_up_proj" if self.is_gated else "up_proj"
        module = SimpleNamespace(
            **dict(zip([first, "down_proj", f"{first}_bias", "down_proj_bias"], tensors, strict=False)),
            num_experts=len(tensors[0]),
            has_gate=self.is_gated,
            has_bias=self.has_bias,
            has_post_expert_norm=False,
            is_transposed=False,
            _is_expert_parallel=True,
            _apply_gate=self.activation,
            act_fn=self.activation,
        )
        # Gathering a token's own weights never waits for the GPU, as grouped products do before Hopper.
        output: torch.Tensor = ALL_EXPERTS_FUNCTIONS["batched_mm" if tokens == 1 else "grouped_mm"](
            module, states, ids, weights
        )
        return output.view(tokens, top_k, -1).sum(1) if self.weighs_input else output


def function_of(module: Any) -> Function | None:
    """None for experts from before transformers had one interface for them."""
    if (form := form_of(module)) is None:
        return None

    def activation(outputs: torch.Tensor) -> Any:
        return form.activate(module, form.in_own_order(outputs, -1))

    return Function(
        activation, form.sizes(module.down_proj)[1], form.order != "ungated", form.has_bias, form.weighs_input
    )
