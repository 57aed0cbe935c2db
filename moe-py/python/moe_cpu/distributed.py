"""A layer whose experts are spread over the ranks of a ``torch.distributed`` group."""

import copy
from typing import Any

import torch
import torch.distributed as dist

from . import _native
from ._checkpoints import Source
from ._layer import Layer
from ._loaded import Loaded
from ._options import Options, PathLike
from ._spec import count

__all__ = ["DistributedLayer"]


class DistributedLayer(Loaded):
    """Each rank holds a run of the routed experts, and the first also holds the shared expert.

    Every rank must make the same calls with the same hidden states, and every rank gets the whole result. If one
    fails or dies, the others get an error. The attributes describe this rank's share.
    """

    num_experts: int
    """The routed experts of all ranks."""
    top_k: int

    def __init__(self, share: _native.Layer, group: dist.ProcessGroup | None) -> None:
        """Use `from_pretrained`."""
        self._share, self._group = Layer(share), group
        self.num_experts, self.top_k = share.shape
        self._describe(share)

    @classmethod
    def from_pretrained(
        cls,
        model: PathLike,
        layer: int,
        *,
        group: dist.ProcessGroup | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: PathLike | None = None,
        local_files_only: bool = False,
        **options: Any,
    ) -> "DistributedLayer":
        """Load this rank's share, with the options of `Layer.from_pretrained`. All ranks of `group` must call it."""
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        try:
            source = Source(
                model, revision=revision, token=token, cache_dir=cache_dir, local_files_only=local_files_only
            )
            checkpoint = source.open(count("layer", layer))
            total = checkpoint.expert_count(layer)
            own = range(total * rank // ranks, total * (rank + 1) // ranks)
            if options.get("cache") is not None:
                options["cache"] = f"{options['cache']}/_rank_{rank}"
            chosen = Options(**options).resolve()
            local = checkpoint.layer(layer, chosen, [at if at in own else None for at in range(total)], rank == 0)
        except Exception:
            _agree(None, group)
            raise
        _agree(total, group)
        return cls(local, group)

    def __deepcopy__(self, memo: dict[int, object]) -> "DistributedLayer":
        """The weights never change, and a process group cannot be copied, so the copy shares both."""
        return copy.copy(self)

    def __call__(
        self,
        hidden_states: torch.Tensor,
        input_ids: torch.Tensor | None = None,
        *,
        topk_ids: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        return_routing: bool = False,
        expert_counts: torch.Tensor | None = None,
    ) -> Any:
        """Return the block's result for [..., H], in the shape and type of `hidden_states`.

        The keywords are those of `Layer`. On every rank they cover the experts of all ranks.
        """
        try:
            flat = hidden_states.reshape(-1, hidden_states.shape[-1])
            returned = self._share(
                flat,
                None if input_ids is None else input_ids.reshape(-1),
                output=torch.empty(flat.shape, dtype=torch.float32),
                topk_ids=_by_token(topk_ids),
                topk_weights=_by_token(topk_weights),
                return_routing=return_routing,
                expert_counts=expert_counts,
            )
        except Exception:
            _agree(None, self._group)
            raise
        share, *routing = returned if return_routing else [returned]
        _agree(share.numel(), self._group)
        dist.all_reduce(share, group=self._group)
        result = share.to(hidden_states.dtype).reshape(hidden_states.shape)
        if not return_routing:
            return result
        return result, *(it.reshape(*hidden_states.shape[:-1], self.top_k) for it in routing)


def _by_token(routing: torch.Tensor | None) -> torch.Tensor | None:
    return None if routing is None else routing.reshape(-1, routing.shape[-1])


def _agree(size: int | None, group: dist.ProcessGroup | None) -> None:
    """Tell the others of a failure (None), or raise if one of them failed or has another size.

    Without this, a failed rank would leave the others waiting, and Gloo would abort on unequal sizes.
    """
    state = torch.tensor([size is None, size or 0, -(size or 0)], dtype=torch.int64)
    dist.all_reduce(state, dist.ReduceOp.MAX, group)
    failed, most, least = state.tolist()
    if size is not None and failed:
        raise RuntimeError("moe_cpu.distributed: another rank failed")
    if size is not None and most != -least:
        raise ValueError(f"moe_cpu.distributed: expected one size on all ranks, found {-least} to {most}")
