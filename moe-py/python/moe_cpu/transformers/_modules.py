"""The modules that stand in for a model's experts and dense layers."""

from typing import Any

import torch

from .. import _native
from .._calls import ExpertsCall
from .._loaded import Loaded
from .._weight import linear


class PackedLinear(torch.nn.Linear):
    """Any module would multiply by a `PackedWeight` on our kernels. This one gets there in half the time."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        own = self._parameters
        # Pruning and parametrizing take a parameter out of there.
        if "weight" in own and "bias" in own:
            return linear(input, own["weight"], own["bias"])
        return super().forward(input)


def run_by_pair(
    call: Any, host: Any, hidden_states: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Run experts that were packed for one id a token, so that the `host` module can norm each one's output."""
    tokens, top_k = ids.shape
    ids = ids.reshape(-1, 1)
    ones = torch.ones_like(ids, dtype=torch.float32)
    outputs: torch.Tensor = call.experts(hidden_states.repeat_interleave(top_k, 0), ids, ones)
    if getattr(host, "has_post_expert_norm", False):
        outputs = host._apply_post_expert_norm(outputs, ids[:, 0].clamp(max=host.num_experts - 1))
    weighted = outputs.reshape(tokens, top_k, outputs.shape[-1]) * weights[..., None]
    return weighted.sum(1).to(hidden_states.dtype)


class PackedExperts(torch.nn.Module, Loaded):
    """Stands in for a model's experts module."""

    def __init__(self, native: _native.Experts) -> None:
        super().__init__()
        self._native = native
        # On a GPU, `load` puts a `HybridCall` here.
        self._call: Any = ExpertsCall(native, lenient=True)
        self._describe(native)

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        return self._call.experts(hidden_states, top_k_index, top_k_weights)

    def extra_repr(self) -> str:
        on_gpu = f", {kept} on the GPU" if (kept := getattr(self._call, "kept", 0)) else ""
        return f"{' and '.join(self._native.formats)}, {self.nbytes} bytes, {self.isa}{on_gpu}"

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError("experts that moe_cpu has packed cannot be saved; keep the original checkpoint")


class ExpertsByPair(PackedExperts):
    """For experts with a norm after each, or whose number for a token is not known until they are called."""

    def __init__(self, native: _native.Experts, host: Any) -> None:
        super().__init__(native)
        # Its own parameters are the experts' weights. A norm is a module within it.
        for name, _ in list(host.named_parameters(recurse=False)):
            delattr(host, name)
        self.host = host

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        return run_by_pair(self._call, self.host, hidden_states, top_k_index, top_k_weights)


class Llama4Block(torch.nn.Module):
    """Llama-4's own block runs every expert on every token, so it is replaced as a whole."""

    def __init__(self, block: Any, experts: PackedExperts) -> None:
        super().__init__()
        self.router = block.router
        self.shared_expert = block.shared_expert
        self.top_k = block.top_k
        self.experts = experts

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        flat = hidden_states.reshape(-1, hidden_states.shape[-1])
        _, logits = self.router(flat)
        best, ids = logits.topk(self.top_k)
        return self.experts(flat, ids, best.float().sigmoid()) + self.shared_expert(flat), logits
