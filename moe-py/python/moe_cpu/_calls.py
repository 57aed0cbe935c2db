"""Calls on packed layers, at once or from a compiled graph. The native `call` is a short cut for the usual one."""

import functools

from . import _native
from ._arrays import Tensor, borrow, dense, empty, optional, refuse_gradient
from ._tracing import Callee, is_tracing, trace


class ExpertsCall(Callee):
    def __init__(self, native: _native.Experts, lenient: bool = False) -> None:
        """With `lenient`, an id that is out of range is skipped rather than refused."""
        super().__init__()
        self._native, self._lenient = native, lenient
        self._offer_shortcut("experts", functools.partial(native.call, lenient))

    def experts(
        self, states: Tensor, ids: Tensor, weights: Tensor, mask: Tensor | None = None, output: Tensor | None = None
    ) -> Tensor:
        is_traced = is_tracing()
        is_usual = output is None and not is_traced
        if is_usual and (result := self._native.call(self._lenient, states, ids, weights, mask)) is not None:
            return result
        refuse_gradient("hidden_states", states)
        refuse_gradient("topk_weights", weights)
        refuse_gradient("output", output)
        if is_traced:
            return trace("experts", self.number, [states, ids, weights, mask], states.shape[-1], output)
        hidden = dense("hidden_states", states)
        if output is None:
            output = empty(states, hidden.shape)
        routing = dense("topk_ids", ids), dense("topk_weights", weights), optional("mask", mask)
        self._native.forward(hidden, *routing, self._lenient, borrow("output", output))
        return output


class LayerCall(Callee):
    def __init__(self, native: _native.Layer) -> None:
        super().__init__()
        self._native = native

    def layer(self, states: Tensor, input_ids: Tensor | None, output: Tensor | None = None) -> Tensor:
        refuse_gradient("hidden_states", states)
        refuse_gradient("output", output)
        if is_tracing():
            return trace("layer", self.number, [states, input_ids], states.shape[-1], output)
        hidden = dense("hidden_states", states)
        if output is None:
            output = empty(states, hidden.shape)
        self._native.forward(hidden, optional("input_ids", input_ids), borrow("output", output))
        return output


class LinearCall(Callee):
    def __init__(self, native: _native.Linear) -> None:
        super().__init__()
        self._native = native
        self.out_features, self.in_features = native.shape
        self._offer_shortcut("linear", native.call)

    def linear(self, x: Tensor, output: Tensor | None = None) -> Tensor:
        is_traced = is_tracing()
        if output is None and not is_traced and (result := self._native.call(x)) is not None:
            return result
        refuse_gradient("x", x)
        refuse_gradient("output", output)
        if is_traced:
            return trace("linear", self.number, [x], self.out_features, output)
        values = dense("x", x)
        if output is None:
            output = empty(x, [*values.shape[:-1], self.out_features])
        self._native.forward(values, borrow("output", output))
        return output
