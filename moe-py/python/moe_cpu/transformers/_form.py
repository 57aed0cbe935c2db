"""How a module of transformers holds its experts, and what it does between their products."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Form:
    order: str
    """How gate and up share a tensor: halves, interleaved, or ungated if there is only up."""
    is_transposed: bool
    """Whether the weights have their inputs first."""
    has_bias: bool
    weighs_input: bool = False
    """Llama-4 multiplies each expert's input by its routing weight."""

    @property
    def names(self) -> tuple[str, ...]:
        """The parameters: gate with up, and down; then any biases."""
        matrices = "up_proj" if self.order == "ungated" else "gate_up_proj", "down_proj"
        return (*matrices, *(f"{it}_bias" for it in matrices if self.has_bias))

    def sizes(self, down: torch.Tensor) -> tuple[int, int]:
        """The hidden size and the width."""
        _, first, second = down.shape
        return (second, first) if self.is_transposed else (first, second)

    def activate(self, module: Any, outputs: torch.Tensor) -> Any:
        """The module's activation of the first product's `outputs`."""
        if self.order == "ungated":
            return module.act_fn(outputs)
        if hasattr(module, "_apply_gate"):
            return module._apply_gate(outputs)
        gate, up = outputs.chunk(2, -1)
        return module.act_fn(gate) * up

    def in_own_order(self, halves: torch.Tensor, dimension: int) -> torch.Tensor:
        """Reorder a `dimension`, counted from the end, that has all of gate and then all of up."""
        if self.order != "interleaved":
            return halves
        return torch.stack(halves.chunk(2, dimension), dimension).flatten(dimension - 1, dimension)


def is_llama4(module: Any) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def form_of(module: Any) -> Form | None:
    """None for any module but experts with transformers' common interface, or Llama-4's."""
    if is_llama4(module):
        return Form("halves", is_transposed=True, has_bias=False, weighs_input=True)
    if not hasattr(module, "is_concatenated"):
        return None
    order = ("halves" if module.is_concatenated else "interleaved") if module.has_gate else "ungated"
    return Form(order, module.is_transposed, module.has_bias)
