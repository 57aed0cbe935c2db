"""A whole layer from a checkpoint."""

from . import _native
from ._arrays import Tensor
from ._calls import LayerCall
from ._checkpoints import Source
from ._loaded import Loaded
from ._options import PathLike, options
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
        threads: int | None = None,
        precision: str = "accurate",
        isa: str = "auto",
        parts: int | None = None,
        pin_threads: bool = False,
        scratch_budget_mib: int | None = None,
        quantize: str | None = None,
        widen_codebooks: bool = False,
        cache: PathLike | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: PathLike | None = None,
        local_files_only: bool = False,
    ) -> "Layer":
        """Load one layer, counted from 0, of a checkpoint as it was released.

        Args:
            model: A folder, a GGUF file, or a Hugging Face model id. Among GGUF models, "ID:Q4_K_M" picks one.
            layer: Multi-token-prediction layers are numbered on from the last.
            threads: The size of a pool of our own. By default, work runs on PyTorch's threads if that has been
                imported, and otherwise on one thread for each core. PyTorch's threads get no NUMA placement.
            precision: "accurate", or "fast" for 8-bit activations with integer weights.
            isa: auto, portable, avx2, avx-vnni, avx512 or amx.
            parts: Cut each expert into this many parts. The default is one for each NUMA node.
            pin_threads: Use a pool of our own, with each thread pinned to a core.
            scratch_budget_mib: Cut long batches into chunks whose buffers fit in this. The default is 240.
            quantize: "int8" or "int4", to shrink float, FP8 or FP4 experts as they load.
            widen_codebooks: Hold GGUF's IQ1, IQ2 and IQ3 types in 4.3 or 4.6 bits, which is faster.
            cache: A folder in which to keep packed weights.
            revision, token, cache_dir, local_files_only: For a model id, as in huggingface_hub.
        """
        chosen = options(
            threads, precision, isa, parts, cache, quantize, pin_threads, scratch_budget_mib, widen_codebooks
        )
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
