"""What `load` is to do about each experts module of a model."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from .. import _native
from .._projection import Projection, matrix
from .._spec import Arrangement, Spec, layer_number
from ._form import Form, form_of, is_llama4
from ._forward import runner_of
from ._modules import Llama4Block, PackedExperts
from ._names import Names, Target, arrangement_of
from ._older import PACKERS
from ._stacks import PackedLayer, Role, install
from ._state import placeholder

# No model has as many layers, so this far apart the numbers of its stacks stay distinct in the cache.
_STACK = 4096


@dataclass
class Step:
    """The packing of one module."""

    name: str
    layer: int
    """Its number in the cache."""
    stored: Arrangement | None = None
    """None if transformers is to load its weights first."""
    twin: str | None = None
    """The module that it shares its weights with, if the files have none for it."""


def steps_for(outline: Any) -> list[Step]:
    steps, taken = [], Counter[int]()
    for name, module in outline.named_modules():
        if form_of(module) or type(module).__name__ in PACKERS:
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
        if (form := form_of(module)) is None:
            continue
        if step.name not in members and (tied := outline.all_tied_weights_keys.get(f"{step.name}.down_proj")):
            step.twin = tied.rpartition(".")[0]
            continue
        step.stored = arrangement_of(module, members[step.name], (form.is_transposed, form.order == "interleaved"))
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


def _top_k(block: Any, module: Any) -> int:
    """Experts for a token, as the router or the config has it. A call may still have another count."""
    stated = [getattr(it, "top_k", None) for it in (block, *block.children())]
    stated += [getattr(getattr(module, "config", None), key, None) for key in ("num_experts_per_tok", "top_k_experts")]
    return next((it for it in stated if isinstance(it, int)), 1)


def pack(step: Step, model: Any, checkpoint: _native.Model, chosen: _native.Options) -> None:
    """Give packed weights to the step's module. Any twin must have its own already."""
    module, block = model.get_submodule(step.name), model.get_submodule(step.name.rpartition(".")[0])
    if (form := form_of(module)) is None:
        return PACKERS[type(module).__name__](module, block, step.name, step.layer, chosen)
    if any(not it.is_cpu for it in module.parameters(recurse=False)):
        raise ValueError(f'device_map: expected {step.name} on the CPU; beside a GPU, pass device="cuda" instead')
    if step.twin:
        for name in form.names:
            setattr(module, name, model.get_parameter(f"{step.twin}.{name}"))
    else:
        activation, (hidden, width) = runner_of(module).gate.required(module), form.sizes(module.down_proj)
        # A norm after each expert needs each one's own output.
        top_k = 1 if getattr(module, "has_post_expert_norm", False) else _top_k(block, module)
        spec = Spec(top_k, hidden, width, *activation, weight_on_input=form.weighs_input, layer=step.layer)
        if step.stored:
            native = checkpoint.experts_under(step.stored, spec, chosen)
        else:
            native = _pack_parameters(module, form, spec, chosen)
        install(module, step.name, PackedLayer(native, activation, width, form.order != "ungated"), _roles(form))
    if is_llama4(module):
        Llama4Block.adopt(block)
    PackedExperts.adopt(module)


def _pack_parameters(module: Any, form: Form, spec: Spec, chosen: _native.Options) -> _native.Experts:
    matrices = []
    for name in form.names[:2]:
        bias = getattr(module, f"{name}_bias") if form.has_bias else None
        matrices.append(matrix(name, Projection(getattr(module, name), bias=bias), form.is_transposed))
    return _native.pack(matrices, form.order, spec, chosen)


def _roles(form: Form) -> list[Role]:
    def oriented(weights: torch.Tensor) -> torch.Tensor:
        return weights.T if form.is_transposed else weights

    first, down = form.names[:2]
    roles = [
        Role(first, False, arrange=lambda it: oriented(form.in_own_order(it, -2))),
        Role(down, True, False, oriented),
    ]
    if form.has_bias:
        roles += [
            Role(f"{first}_bias", False, True, lambda it: form.in_own_order(it, -1)),
            Role(f"{down}_bias", True, True),
        ]
    return roles
