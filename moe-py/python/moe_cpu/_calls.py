"""Calls on packed layers, at once or from a compiled graph. The native `call` is a short cut for the usual one."""

import functools

from . import _native
from ._arrays import Tensor, borrow, dense, empty, empty_routing, optional, refuse_gradient
from ._tracing import Callee, copy_result, is_tracing, trace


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
        self.num_experts, self.top_k = native.shape

    def layer(
        self,
        states: Tensor,
        input_ids: Tensor | None,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        output: Tensor | None = None,
        counts: Tensor | None = None,
        reports: bool = False,
    ) -> Tensor:
        """`ids` and `weights` stand in for the router's. With `reports`, those that were used follow the result."""
        refuse_gradient("hidden_states", states)
        refuse_gradient("topk_weights", weights)
        refuse_gradient("output", output)
        if (ids is None) != (weights is None):
            raise TypeError("expected both of topk_ids and topk_weights, or neither")
        if is_tracing():
            return self._trace([states, input_ids, ids, weights], output, counts, reports)
        hidden = dense("hidden_states", states)
        if output is None:
            output = empty(states, hidden.shape)
        given = None if ids is None else (dense("topk_ids", ids), dense("topk_weights", weights))
        used = empty_routing(states, [*hidden.shape[:-1], self.top_k]) if reports else None
        report = None if used is None else (borrow("ids", used[0]), borrow("weights", used[1]))
        written = optional("expert_counts", counts), borrow("output", output)
        self._native.forward(hidden, optional("input_ids", input_ids), given, report, *written)
        return output if used is None else (output, *used)

    def _trace(self, inputs: list[Tensor], output: Tensor | None, counts: Tensor | None, reports: bool) -> Tensor:
        if counts is None and not reports:
            return trace("layer", self.number, inputs, inputs[0].shape[-1], output)
        from ._operators import torch

        dtype = None if output is None else output.dtype
        number = torch.as_tensor(self.number)
        result, ids, weights = torch.ops.moe_cpu.routed_layer(number, *inputs, self.top_k, dtype)
        if output is not None:
            result = copy_result(result, output)
        if counts is not None:
            if counts.shape != (self.num_experts,) or counts.dtype != torch.int64:
                raise ValueError(f"expert_counts: expected int64 of shape [{self.num_experts}]")
            # An id of -1 adds nothing to the first count.
            counts.index_add_(0, ids.flatten().clamp(min=0).long(), (ids.flatten() >= 0).long())
        return (result, ids, weights) if reports else result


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
