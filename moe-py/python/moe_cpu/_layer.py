"""A whole layer from a checkpoint."""

from typing import Any

from . import _native
from ._arrays import Tensor
from ._calls import LayerCall
from ._checkpoints import Source
from ._loaded import Loaded
from ._options import Options, PathLike
from ._spec import count


class Layer(Loaded):
    """A model's MoE block: the router, the routed experts and any shared expert."""

    num_experts: int
    """The routed experts that the router chooses from."""
    top_k: int
    """Experts for each token."""

    def __init__(self, native: _native.Layer) -> None:
        """Use `from_pretrained`."""
        self._call = LayerCall(native)
        self.num_experts, self.top_k = native.shape
        self._describe(native)

    @classmethod
    def from_pretrained(
        cls,
        model: PathLike,
        layer: int,
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: PathLike | None = None,
        local_files_only: bool = False,
        **options: Any,
    ) -> "Layer":
        """Load one layer, counted from 0, of a checkpoint as it was released.

        Args:
            model: A folder, a GGUF file, or a Hugging Face model id. Among GGUF models, "ID:Q4_K_M" picks one.
            layer: Multi-token-prediction layers are numbered on from the last.
            revision, token, cache_dir, local_files_only: For a model id, as in huggingface_hub.
            options: The fields of `Options`.
        """
        chosen = Options(**options).resolve()
        layer = count("layer", layer)
        source = Source(model, revision=revision, token=token, cache_dir=cache_dir, local_files_only=local_files_only)
        return cls(source.open(layer).layer(layer, chosen, None, True))

    def __call__(
        self,
        hidden_states: Tensor,
        input_ids: Tensor | None = None,
        *,
        output: Tensor | None = None,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        return_routing: bool = False,
        expert_counts: Tensor | None = None,
    ) -> Tensor:
        """Return the block's result, in the shape and type of `hidden_states`.

        Args:
            hidden_states: [T, H] or [batch, length, H], in float32, bfloat16 or float16.
            input_ids: Each token's id in the vocabulary, for DeepSeek-V4's hash layers and images.
            output: A contiguous tensor of that shape, or [T, H], to fill and return, of any of the three types.
            topk_ids, topk_weights: Each token's experts and weights, [..., top_k], in place of the router's. The
                weights are used as they are, and an id of -1 adds nothing. Any shared expert runs as usual.
            return_routing: Return `(result, topk_ids, topk_weights)`, with those that were used, as int32 and float32.
            expert_counts: An int64 tensor of [num_experts], to which each expert's count of tokens is added. With a
                row for each layer, such counts are what `moe_cpu.kt.generate_gpu_experts_masks` takes.
        """
        return self._call.layer(hidden_states, input_ids, topk_ids, topk_weights, output, expert_counts, return_routing)
