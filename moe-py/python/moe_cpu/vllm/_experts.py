"""vLLM's routed experts on our kernels. It routes, runs any shared expert, and sums over the ranks."""

import math
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from .. import _native
from .._calls import ExpertsCall
from .._loaded import Loaded
from .._spec import Spec, layer_number, slots
from . import _forms as forms
from ._forms import ALL, Form, Part
from ._quantizers import Unsupported
from ._settings import Settings
from ._staging import Staging


def _activation(moe: Any) -> tuple[str, dict[str, float]]:
    """Our name and parameters for what vLLM's `apply_moe_activation` would compute."""
    name, limit = moe.activation.value, moe.swiglu_limit
    alpha, beta = 1.0 if moe.swiglu_alpha is None else moe.swiglu_alpha, moe.swiglu_beta or 0.0
    if name in ("silu", "swigluoai_uninterleave") and (alpha, beta) == (1, 0):
        return ("silu", {}) if limit is None else ("clamped_swiglu", {"limit": limit})
    if name == "swigluoai_uninterleave" and beta == 1 and limit is not None:
        return "swigluoai", {"alpha": alpha, "limit": limit}
    if name == "swiglustep":
        return name, {} if limit is None else {"limit": limit}
    if name == "situ" and limit is None:
        linear_beta = moe.activation_situ_linear_beta or 0
        return name, {"beta": moe.activation_situ_beta, "linear_beta": linear_beta if linear_beta > 0 else math.inf}
    if name in ("gelu", "gelu_tanh", "relu2_no_mul", "swigluoai") and limit is None and (alpha, beta) == (1, 0):
        return name, {}
    raise Unsupported(f"its activation is {name}, with the limit {limit}, alpha {alpha} and beta {beta}")


def _wrap(form: Form, part: Part, memory: torch.Tensor, loader: Any) -> torch.nn.Parameter:
    parameter = torch.nn.Parameter(memory, requires_grad=False)
    spread = "block" if form.block else "group"
    scope = "tensor" if part.outputs is ALL else "channel" if part.inputs is ALL else spread
    vars(parameter).update(weight_loader=loader, quant_method=scope, is_transposed=form.inputs_first)
    return parameter


class PackedExpertsMethod(FusedMoEMethodBase, Loaded):  # type: ignore[misc]
    # vLLM's loader looks for "ModelOpt" and "compressed" in this class's name, so it must have neither.

    # vLLM adds the constants that stand in for some experts, and maps the others' ids as it loads each tensor.
    supports_expert_substitution = True

    def __init__(self, layer: Any, form: Form | None, settings: Settings) -> None:
        super().__init__(layer.moe_config)
        self.form = form or forms.floats(layer.params_dtype)
        self._settings, self._activation = settings, _activation(self.moe)
        # This is gpt-oss, whose own loader leaves gate and up interleaved, and cuts the width into whole blocks.
        self._is_interleaved = self.moe.activation.value == "swigluoai"
        if self._is_interleaved and form not in (None, forms.mxfp4()):
            raise Unsupported(f"it has gate and up interleaved, in {self.form.name}")
        self.weight_dtype = self.form.name  # That loader reads it.

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, act_dtype: Any, moe_parallel_config: Any
    ) -> tuple[int, int]:
        unit = 32 if self._is_interleaved and self.form.name == "mxfp4" else 1
        return hidden_size, unit * forms.elements(intermediate_size_per_partition, unit)

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        width, loader = intermediate_size_per_partition, extra_weight_attrs["weight_loader"]
        if self.moe.tp_size > 1:
            self.form.require_whole(layer.layer_name, "outputs", width)
            self.form.require_whole(layer.layer_name, "inputs", width)
        first = [width] * (2 if self.moe.is_act_and_mul else 1)
        self._first = self._stage(layer, "w13_", num_experts, first, hidden_size, loader)
        self._down = self._stage(layer, "w2_", num_experts, [hidden_size], width, loader)

    def _stage(self, layer: Any, start: str, count: int, outputs: list[int], inputs: int, loader: Any) -> Staging:
        staging = Staging(layer, layer.layer_name, start, self.form)
        staging.create(
            lambda part: (count, *self.form.shape(part, outputs, inputs)),
            loader,
            lambda *arguments: _wrap(self.form, *arguments),
        )
        if self.moe.has_bias:
            bias: Any = torch.nn.Parameter(torch.zeros(count, sum(outputs), dtype=torch.float32), requires_grad=False)
            bias.weight_loader = loader
            layer.register_parameter(f"{start}bias", bias)
        return staging

    def process_weights_after_loading(self, layer: Any) -> None:
        hidden, room = layer.hidden_size, layer.intermediate_size_per_partition
        # The last ranks' room may be partly padding.
        width = min(room, self.moe.intermediate_size - self.moe.tp_rank * room)
        if self._is_interleaved:
            order, runs = "interleaved", [range(2 * width)]
        elif self.moe.is_act_and_mul:
            order, runs = "separate", [range(width), range(room, room + width)]
        else:
            order, runs = "ungated", [range(width)]
        first, down = self._first.take(), self._down.take()
        matrices = []
        for index, rows in enumerate(runs):
            bias = layer.w13_bias[:, rows.start : rows.stop] if self.moe.has_bias else None
            matrices.append(self.form.matrix(self._first.name, self.form.cut(first, index, rows, hidden), bias))
        # The ranks' results are summed, so only one of them adds down's bias.
        bias = layer.w2_bias if self.moe.has_bias and self.moe.tp_rank == 0 else None
        matrices.append(self.form.matrix(self._down.name, self.form.cut(down, 0, range(hidden), width), bias))

        spec = Spec(layer.top_k, hidden, width, *self._activation, layer=layer_number(layer.layer_name))
        spec.weight_on_input = layer.apply_router_weight_on_input
        spec.expert_map = None if layer.expert_map is None else slots("expert_map", layer.expert_map)
        native = _native.pack(matrices, order, spec, self._settings.options())
        self._describe(native)
        self._call = ExpertsCall(native)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """vLLM is not to quantize the activations."""
        return FUSED_MOE_UNQUANTIZED_CONFIG

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: Any,
    ) -> Any:
        return self._call.experts(x, topk_ids, topk_weights)
