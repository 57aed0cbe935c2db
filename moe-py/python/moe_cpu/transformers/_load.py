"""Loads a model with its experts held once."""

import re
from typing import Any

import torch
from transformers import GenerationConfig

from .. import _native
from .._checkpoints import Source
from .._experts import run
from .._loaded import Loaded
from .._options import PathLike, options
from .._spec import Spec
from ._config import is_wrapped_kimi, outline_of
from ._gate import identify
from ._state import dense_state

# The keywords of `from_pretrained` that say where the files come from.
_HUB_KEYWORDS = ("revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder")
# What Kimi-K2.5 puts before the names of its language model's tensors.
_TEXT = "language_model."


class PackedExperts(torch.nn.Module, Loaded):
    """Stands in for a model's experts module."""

    def __init__(self, native: _native.Experts) -> None:
        super().__init__()
        self._native = native
        self._describe(native)

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        return run(self._native, hidden_states, top_k_index, top_k_weights, lenient=True)

    def extra_repr(self) -> str:
        return f"{' and '.join(self._native.formats)}, {self.nbytes} bytes, {self.isa}"

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError("experts that moe_cpu has packed cannot be saved; keep the original checkpoint")


class _Llama4Block(torch.nn.Module):
    """Llama-4's own block runs every expert on every token, so it is replaced as a whole."""

    def __init__(self, block: Any, experts: PackedExperts) -> None:
        super().__init__()
        self.router, self.shared_expert, self.top_k, self.experts = (
            block.router,
            block.shared_expert,
            block.top_k,
            experts,
        )

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        flat = hidden_states.reshape(-1, hidden_states.shape[-1])
        _, logits = self.router(flat)
        best, ids = logits.topk(self.top_k)
        return self.experts(flat, ids, best.float().sigmoid()) + self.shared_expert(flat), logits


def _is_llama4(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def load(
    model: PathLike,
    *,
    dtype: torch.dtype = torch.bfloat16,
    quantize: str | None = None,
    threads: int | None = None,
    precision: str = "accurate",
    isa: str = "auto",
    parts: int | None = None,
    pin_threads: bool = False,
    scratch_budget_mib: int | None = None,
    cache: PathLike | None = None,
    **keywords: Any,
) -> Any:
    """Return the causal language model of a folder or hub id, with its routed experts packed and held only once.

    Quantized experts stay quantized, and `quantize` shrinks float ones. All other weights become `dtype`, even if the
    checkpoint has them quantized. The options are those of `Layer.from_pretrained`; further keywords mean what they
    do in transformers' `from_pretrained`. A model's own code is never run, whatever `trust_remote_code` says.
    """
    chosen = options(threads, precision, isa, parts, cache, quantize, pin_threads, scratch_budget_mib)
    keywords.pop("trust_remote_code", None)
    source = Source(model, **{key: it for key in _HUB_KEYWORDS if (it := keywords.pop(key, None)) is not None})
    # The config comes first, so that a model which cannot be built is refused before its shards are fetched.
    folder = source.folder
    outline = outline_of(folder, dtype)
    names = [name for name, it in outline.named_modules() if hasattr(it, "is_concatenated") or _is_llama4(it)]
    if not names:
        raise NotImplementedError(f"{type(outline).__name__} has no experts module that moe_cpu knows")

    checkpoint = source.open(None)

    # transformers gets one zero, stretched to the right shape, in place of each tensor of experts.
    state = dense_state(folder, checkpoint, dtype)
    if is_wrapped_kimi(folder):
        state = {key.removeprefix(_TEXT): it for key, it in state.items() if key.startswith(_TEXT)}
    for name in names:
        for key, parameter in outline.get_submodule(name).named_parameters(prefix=name):
            state[key] = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
    result = type(outline).from_pretrained(None, config=outline.config, state_dict=state, dtype=dtype, **keywords)
    del state
    if source.has("generation_config.json"):
        result.generation_config = GenerationConfig.from_pretrained(folder)

    for name in names:
        module, parent = result.get_submodule(name), name.rpartition(".")[0]
        spec = Spec(*checkpoint.sizes[1:], layer=int(re.findall(r"layers\.(\d+)\.", name)[-1]))
        if _is_llama4(module):
            experts = PackedExperts(checkpoint.experts(spec, chosen))
            result.set_submodule(parent, _Llama4Block(result.get_submodule(parent), experts))
        else:
            spec.activation, spec.parameters = identify(module)
            result.set_submodule(name, PackedExperts(checkpoint.experts(spec, chosen)))
    return result.requires_grad_(False).eval()
