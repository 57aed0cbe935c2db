"""Chooses how each call of an experts module runs: on packed weights, on floats in place, or through PyTorch."""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .._arrays import Tensor
from .._in_place import InPlaceCall
from .._spec import Spec
from .._tracing import Callee, callee, trace
from .._weight import PackedWeight
from . import _by_projection
from ._adapted import Adapted
from ._form import Form, form_of
from ._gate import Activation, Gate
from ._stacks import PackedLayer, layer_of, stack_of

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_PLAIN = (torch.nn.Parameter, torch.Tensor)


class Runner(Callee):
    """Runs the experts of one module. It keeps nothing that follows from a weight, so any of those may change."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        form = form_of(module)
        assert form
        self._module, self.form, self.names = weakref.ref(module), form, form.names
        self.gate = Gate(form.activate, form.order)
        self._in_place: tuple[object, InPlaceCall] | None = None

    def run(self, module: Any, tensors: list[Any], states: Tensor, ids: Tensor, weights: Tensor) -> Any:
        """`tensors` are those of `names`."""
        if type(tensors[0]) in _PLAIN and all(type(it) in _PLAIN for it in tensors):
            return self._run_floats(module, tensors, states, ids, weights)
        if layer := layer_of(tensors, self.names):
            is_usual = states.dtype in _FLOATS and not needs_gradients(tensors, states, weights)
            if is_usual and self.gate.current(module) == layer.activation:
                return _run_packed(layer, module, states, ids, weights)
        elif floats := self._as_floats(module, tensors, states, weights):
            return self._run_floats(module, floats, states, ids, weights)
        return _by_projection.run(self.form, module, tensors, states, ids, weights)

    def _as_floats(self, module: Any, tensors: list[Any], states: Tensor, weights: Tensor) -> list[Any] | None:
        """The floats of a module whose weights have been changed for good, if they can run in place."""
        own = [module._parameters.get(name) for name in self.names]
        # An adapter is added afresh in each call, and is no parameter of the module.
        if any(it is not tensor for it, tensor in zip(own, tensors, strict=True)) or not states.is_cpu:
            return None
        # Packed weights serve only as a whole. Decoding the rest in every call would be far slower.
        for stack in filter(None, map(stack_of, tensors)):
            stack.hand_over(None)
        if needs_gradients(tensors, states, weights):
            return None
        return [it.unpacked() if type(it) is PackedWeight else it for it in tensors]

    def _run_floats(self, module: Any, tensors: list[Any], states: Tensor, ids: Tensor, weights: Tensor) -> Any:
        down = tensors[1]
        is_ours = states.is_cpu and down.is_cpu and states.dtype in _FLOATS and down.dtype in _FLOATS
        if not is_ours or needs_gradients(tensors, states, weights):
            return _run_stock(self.form, module, tensors, states, ids, weights)
        has_norm = getattr(module, "has_post_expert_norm", False)
        top_k = 1 if has_norm else ids.shape[-1]
        call = self._call_in_place(self.gate.required(module), top_k, down)
        tensors = tensors if self.form.has_bias else [*tensors, None, None]
        if has_norm:
            return _run_by_pair(lambda *batch: call(tensors, *batch), module, states, ids, weights)
        return call(tensors, states, ids, weights)

    def _call_in_place(self, activation: Activation, top_k: int, down: torch.Tensor) -> InPlaceCall:
        key, form = (activation, top_k, down.shape), self.form
        if (known := self._in_place) is None or known[0] != key:
            spec = Spec(top_k, *form.sizes(down), *activation, weight_on_input=form.weighs_input)
            names = [*self.names[:2], *(f"{it}_bias" for it in self.names[:2])]
            known = self._in_place = key, InPlaceCall(form.order, form.is_transposed, spec, names, lenient=True)
        return known[1]

    def module(self, states: Tensor, ids: Tensor, weights: Tensor, given: list[Any], output: Tensor) -> Tensor:
        """The operator that a compiled graph calls. There, the number of a packed weight stands for it."""
        module: Any = self._module()
        own = (module._parameters.get(name) for name in self.names)
        tensors = [it if it.dim() else _weight_of(it, known) for it, known in zip(given, own, strict=True)]
        with torch.no_grad():
            return output.copy_(self.run(module, tensors, states, ids, weights))


def _weight_of(number: torch.Tensor, known: Any) -> Any:
    packed = callee(number)
    return known if getattr(known, "packed", None) is packed else PackedWeight.parameter(packed)


def needs_gradients(tensors: list[Any], *inputs: Tensor) -> bool:
    return torch.is_grad_enabled() and any(type(it) is Adapted or it.requires_grad for it in (*inputs, *tensors))


def _run_packed(layer: PackedLayer, module: Any, states: Tensor, ids: Tensor, weights: Tensor) -> Any:
    if getattr(module, "has_post_expert_norm", False):
        return _run_by_pair(layer.call.experts, module, states, ids, weights)
    top_k = ids.shape[-1]
    if top_k == layer.top_k:
        return layer.call.experts(states, ids, weights)
    # The router has another count than the one that was packed for, so a token takes one or more padded rows.
    rows = -(-top_k // layer.top_k)
    padding = 0, rows * layer.top_k - top_k
    routing = (F.pad(it, padding, value=filler).view(-1, layer.top_k) for it, filler in ((ids, -1), (weights, 0)))
    outputs = layer.call.experts(states.repeat_interleave(rows, 0), *routing)
    return outputs.view(len(states), rows, states.shape[-1]).sum(1)


def _run_by_pair(call: Any, module: Any, states: Tensor, ids: Tensor, weights: Tensor) -> Any:
    """Run experts that take one id a token, so that the module can norm each one's output."""
    tokens, top_k = ids.shape
    ids = ids.reshape(-1, 1)
    outputs = call(states.repeat_interleave(top_k, 0), ids, torch.ones_like(ids, dtype=torch.float32))
    outputs = module._apply_post_expert_norm(outputs, ids[:, 0].clamp(max=module.num_experts - 1))
    weighted = outputs.reshape(tokens, top_k, outputs.shape[-1]) * weights[..., None]
    return weighted.sum(1).to(states.dtype)


def _run_stock(form: Form, module: Any, tensors: list[Any], states: Tensor, ids: Tensor, weights: Tensor) -> Any:
    """transformers' own function has no weights on the input, no F64, and no weights on another device."""
    down = tensors[1]
    if form.weighs_input or down.dtype not in _FLOATS or down.device != states.device:
        return _by_projection.run(form, module, tensors, states, ids, weights)
    return ALL_EXPERTS_FUNCTIONS["grouped_mm"](module, states, ids, weights)


_OF_MODULE: weakref.WeakKeyDictionary[torch.nn.Module, Runner] = weakref.WeakKeyDictionary()


def runner_of(module: Any) -> Runner:
    if (runner := _OF_MODULE.get(module)) is None:
        runner = _OF_MODULE[module] = Runner(module)
    return runner


def forward(module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
    """The function behind ``experts_implementation="moe_cpu"``, and the `forward` of a module that `load` packs."""
    if torch.compiler.is_compiling():
        return _trace(module, hidden_states, top_k_index, top_k_weights)
    runner, own = runner_of(module), module._parameters
    tensors = [own[name] if name in own else getattr(module, name) for name in runner.names]
    return runner.run(module, tensors, hidden_states, top_k_index, top_k_weights)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _number(module: Any, identity: int) -> int:
    """This runs once, as a graph is traced. Asking for the `identity` ties that graph to the module."""
    return int(runner_of(module).number)


def _trace(module: Any, states: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Any:
    form: Any = form_of(module)
    tensors = [getattr(module, name) for name in form.names]
    if (
        states.is_cpu
        and not needs_gradients(tensors, states, weights)
        and not any(type(it) is Adapted for it in tensors)
    ):
        given = [it.number if type(it) is PackedWeight else it for it in tensors]
        number = module._number if hasattr(module, "_number") else _number(module, id(module))
        return trace("module", number, [states, ids, weights, given], states.shape[-1])
    if all(type(it) in _PLAIN for it in tensors):
        return _run_stock(form, module, tensors, states, ids, weights)
    return _forward_outside_graph(module, states, ids, weights)


_forward_outside_graph = torch.compiler.disable(forward)
