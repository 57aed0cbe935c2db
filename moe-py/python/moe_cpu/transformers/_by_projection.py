"""Runs experts one projection at a time, with PyTorch in between.

That is for calls which need gradients, for an adapter beside packed weights, and for an activation that has changed
since they were packed. No more than one expert's weights are decoded at once.
"""

from dataclasses import dataclass
from typing import Any

import torch

from .._arrays import borrow
from .._dense import has_wide_instructions
from .._weight import PackedWeight
from ._adapted import Adapted
from ._form import Form
from ._stacks import PackedLayer, Stack, stack_of

# Up to so many tokens for each expert, our f32 kernels are done before PyTorch could have its floats.
_MOST_NATIVE_TOKENS = 12


@dataclass(frozen=True)
class _Groups:
    """The pairs of a token and an expert, in the order of their experts."""

    ids: torch.Tensor
    """The expert of each pair."""
    experts: list[int]
    counts: list[int]
    """The pairs of each of those experts."""


def run(
    form: Form, module: Any, tensors: list[Any], states: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """`tensors` are those of `form.names`. An id that is out of range adds nothing."""
    first, down, *biases = tensors
    flat = ids.flatten()
    pairs = ((flat >= 0) & (flat < first.shape[0])).nonzero()[:, 0]
    pairs = pairs[flat[pairs].argsort(stable=True)]
    experts, counts = flat[pairs].unique_consecutive(return_counts=True)
    groups = _Groups(flat[pairs], experts.tolist(), counts.tolist())
    if not groups.experts:
        return states * 0
    tokens, factors = pairs // ids.shape[1], weights.flatten()[pairs, None]
    x = states.index_select(0, tokens)
    if form.weighs_input:
        x = (x * factors).to(x.dtype)
    of_first, of_down = biases or (None, None)
    x = form.activate(module, _project(form, groups, x, first, of_first))
    x = _project(form, groups, x, down, of_down)
    if getattr(module, "has_post_expert_norm", False):
        x = module._apply_post_expert_norm(x, groups.ids)
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    sums: torch.Tensor = x.new_zeros(states.shape).index_add(0, tokens, x if form.weighs_input else x * factors)
    return sums.to(states.dtype)


def _project(form: Form, groups: _Groups, x: torch.Tensor, weight: Any, bias: Any) -> Any:
    """Each pair's product with its expert's matrix of `weight`, plus any bias."""
    adapter = weight if isinstance(weight, Adapted) and weight.is_apart() else None
    base = weight if adapter is None else adapter.base
    if (stack := _frozen_stack(base)) is None:
        outputs = _through(groups, x, [base if form.is_transposed else base.mT])
    else:
        # Our kernels add the bias that was packed, so they serve only while that is the bias.
        of_bias = _frozen_stack(bias)
        is_own = of_bias is not None and (of_bias.layer, of_bias.role.is_down) == (stack.layer, stack.role.is_down)
        is_native = (bias is None or is_own) and _is_native_faster(stack, groups, x)
        outputs = _PackedProduct.apply(x, stack.layer, stack.role.is_down, groups, is_native)
        outputs = outputs if stack.role.is_down else form.in_own_order(outputs, -1)
        bias = None if is_native else bias
    if adapter is not None:
        factors = [adapter.left, adapter.right] if form.is_transposed else [adapter.right.mT, adapter.left.mT]
        outputs = outputs.add(_through(groups, x, factors), alpha=adapter.scale)
    return outputs if bias is None else outputs + bias.to(x.device)[groups.ids]


def _frozen_stack(tensor: Any) -> Stack | None:
    is_frozen = type(tensor) is PackedWeight and not (torch.is_grad_enabled() and tensor.requires_grad)
    return stack_of(tensor) if is_frozen else None


def _is_native_faster(stack: Stack, groups: _Groups, x: torch.Tensor) -> bool:
    if not (stack.layer and stack.layer.can_project and x.is_cpu and x.dtype != torch.float64):
        return False
    return len(x) <= _MOST_NATIVE_TOKENS * len(groups.experts) or not has_wide_instructions(x.dtype)


def _through(groups: _Groups, x: torch.Tensor, stacks: list[torch.Tensor]) -> torch.Tensor:
    """Each pair times its expert's matrix of each of `stacks` in turn. Those are [experts, inputs, outputs]."""
    pieces = list(x.split(groups.counts))
    for stack in stacks:
        # Indexing would give each expert a gradient as large as the whole stack.
        matrices = stack.unbind() if stack.requires_grad and torch.is_grad_enabled() else stack
        pieces = [it @ matrices[expert].to(x) for it, expert in zip(pieces, groups.experts, strict=True)]
    return torch.cat(pieces)


class _PackedProduct(torch.autograd.Function):
    """The products with packed weights that are not trained. The backward pass decodes them afresh."""

    @staticmethod
    def forward(
        context: Any, x: torch.Tensor, layer: PackedLayer, is_down: bool, groups: _Groups, is_native: bool
    ) -> Any:
        context.arguments = layer, is_down, groups
        if not is_native:
            return _with_decoded(x, layer, is_down, groups, is_backward=False)
        readers = 1 + layer.is_gated
        projections = [readers] if is_down else range(readers)
        outputs = x.new_empty(len(projections), len(x), layer.shapes[is_down][0] // len(projections))
        inputs, ids = borrow("x", x.detach().contiguous()), groups.ids.tolist()
        for projection, output in zip(projections, outputs, strict=True):
            layer.native.project(projection, inputs, ids, borrow("output", output))
        return torch.cat(outputs.unbind(), 1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        layer, is_down, groups = context.arguments
        return _with_decoded(gradient, layer, is_down, groups, is_backward=True), None, None, None, None


def _with_decoded(x: torch.Tensor, layer: PackedLayer, is_down: bool, groups: _Groups, is_backward: bool) -> Any:
    # Where PyTorch has to emulate a narrow type, its products in F32 are many times as fast.
    is_narrow_slow = x.is_cpu and x.dtype != torch.float64 and not has_wide_instructions(x.dtype)
    inputs = x.float() if is_narrow_slow else x
    outputs = inputs.new_empty(len(x), layer.shapes[is_down][is_backward])
    for expert, own, place in zip(
        groups.experts, inputs.split(groups.counts), outputs.split(groups.counts), strict=True
    ):
        matrix = layer.matrix(expert, is_down, inputs.dtype).to(x.device)
        torch.mm(own, matrix if is_backward else matrix.T, out=place)
    return outputs.to(x.dtype)
