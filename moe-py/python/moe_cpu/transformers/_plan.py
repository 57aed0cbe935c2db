"""What `load` is to do about each experts module of a model."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from .. import _native
from .._spec import Arrangement, Spec, layer_number
from ._forward import pack_parameters, sizes_of
from ._gate import gated, identify
from ._modules import ExpertsByPair, Llama4Block, PackedExperts
from ._names import Names, Target, arrangement_of
from ._older import BUILDERS
from ._state import placeholder

# No model has as many layers, so this far apart the numbers of its stacks stay distinct in the cache.
_STACK = 4096


@dataclass
class Step:
    """The replacement of one module."""

    name: str
    layer: int
    """Its number in the cache."""
    stored: Arrangement | None = None
    """None if transformers is to load its weights first."""
    twin: str | None = None
    """The module that it shares its weights with, if the files have none for it."""


def _is_llama4(module: Any) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def steps_for(outline: Any) -> list[Step]:
    steps, taken = [], Counter[int]()
    for name, module in outline.named_modules():
        if hasattr(module, "is_concatenated") or _is_llama4(module) or type(module).__name__ in BUILDERS:
            layer = layer_number(name)
            steps.append(Step(name, layer + _STACK * taken[layer]))
            taken[layer] += 1
    if not steps:
        raise NotImplementedError(f"{type(outline).__name__} has no experts module that moe_cpu knows")
    return steps


def locate(steps: list[Step], outline: Any, names: Names, tensors: list[str]) -> set[str]:
    """Find each step's experts among the checkpoint's `tensors`, and return those that we read ourselves."""
    members = names.by_module(tensors, [step.name for step in steps])
    ours: set[str] = set()
    for step in steps:
        module = outline.get_submodule(step.name)
        if type(module).__name__ in BUILDERS:
            continue
        if step.name not in members and (tied := outline.all_tied_weights_keys.get(f"{step.name}.down_proj")):
            step.twin = tied.rpartition(".")[0]
            continue
        layout = (True, False) if _is_llama4(module) else (module.is_transposed, not module.is_concatenated)
        step.stored = arrangement_of(module, members[step.name], layout)
        if step.stored:
            ours |= _claim(step.stored, module, members[step.name], tensors)
    return ours


def _claim(stored: Arrangement, module: Any, members: dict[str, Target], tensors: list[str]) -> set[str]:
    """The tensors of some experts, understood or not. What else lies among them becomes `stored.others`."""
    start = f"{stored.module}."
    of_submodules = tuple(f"{name}." for name, _ in module.named_children())
    ours = set()
    for tensor in (it for it in tensors if it.startswith(start)):
        rest = tensor.removeprefix(start)
        is_member = tensor in members and not members[tensor].name.startswith(of_submodules)
        if is_member or rest[0].isdigit() or rest.startswith(tuple(stored.names)):
            ours.add(tensor)
        else:
            stored.others.append(rest)
    return ours


def placeholders(steps: list[Step], outline: Any) -> dict[str, torch.Tensor]:
    """For each tensor of experts that we read ourselves."""
    state = {}
    for step in (it for it in steps if it.stored):
        for key, parameter in outline.get_submodule(step.name).named_parameters(step.name, recurse=False):
            state[key] = placeholder(parameter)
    return state


def _top_k(block: Any, module: Any) -> int | None:
    """Experts for a token, as the router or the config has it."""
    stated = [getattr(it, "top_k", None) for it in (block, *block.children())]
    stated += [getattr(getattr(module, "config", None), key, None) for key in ("num_experts_per_tok", "top_k_experts")]
    return next((it for it in stated if isinstance(it, int)), None)


def replace(step: Step, model: Any, checkpoint: _native.Model, chosen: _native.Options) -> None:
    """Put packed experts in the place of the step's module. Any twin must have been replaced."""
    block_name = step.name.rpartition(".")[0]
    module, block = model.get_submodule(step.name), model.get_submodule(block_name)
    if step.twin:
        model.set_submodule(step.name, model.get_submodule(step.twin))
        return
    if builder := BUILDERS.get(type(module).__name__):
        model.set_submodule(step.name, builder(module, block, step.layer, chosen))
        return
    if step.stored and _is_llama4(module):
        _, width, hidden = module.down_proj.shape
        spec = Spec(block.top_k, hidden, width, *gated(module, module.act_fn), weight_on_input=True, layer=step.layer)
        experts = PackedExperts(checkpoint.experts_under(step.stored, spec, chosen))
        model.set_submodule(block_name, Llama4Block(block, experts))
        return
    top_k = None if module.has_post_expert_norm else _top_k(block, module)
    spec = Spec(top_k or 1, *sizes_of(module), *identify(module), layer=step.layer)
    if step.stored:
        native = checkpoint.experts_under(step.stored, spec, chosen)
    else:
        native = pack_parameters(module, spec, chosen)
    model.set_submodule(step.name, PackedExperts(native) if top_k else ExpertsByPair(native, module))
