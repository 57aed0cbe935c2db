"""vLLM's dense layers and output heads on our kernels."""

import itertools
from collections import defaultdict
from typing import Any

import torch
from vllm.model_executor import parameter as parameters
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from .. import _native
from .._dense import Dense, is_router, is_torch_faster, pack_floats
from .._weight import PackedWeight
from ._forms import ALL, Form, Part
from ._settings import Settings
from ._staging import Staging


class PackedMethod(UnquantizedLinearMethod, UnquantizedEmbeddingMethod):  # type: ignore[misc]
    """The method of a layer that has been packed. To vLLM it is unquantized, since its `weight` reads as floats."""

    supports_pre_processed_weights = False

    def __init__(self, matrices: list[Dense]) -> None:
        """Several matrices give their outputs one after another."""
        self.matrices = matrices

    def process_weights_after_loading(self, layer: Any) -> None:
        pass

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if len(self.matrices) == 1:
            output = self.matrices[0].linear(x)
        else:
            output = torch.cat([it.linear(x) for it in self.matrices], -1)
        return output if bias is None else output.add_(bias)

    def embedding(self, layer: Any, input_: torch.Tensor) -> torch.Tensor:
        return self.matrices[0].rows(input_)


def _is_read_by_attention(layer: Any) -> bool:
    """MLA keeps views of this layer's floats, and multiplies by them in each step."""
    return getattr(layer, "_cpu_skip_gemm_dispatch", False)


def take_floats(model: Any, settings: Settings) -> None:
    """Pack the float dense layers of a loaded model. Embeddings that are tied to one then share it."""
    holders = defaultdict(list)
    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase | VocabParallelEmbedding) and hasattr(layer, "weight"):
            holders[id(layer.weight)].append((name, layer))
    for group in holders.values():
        name, layer = group[-1]
        is_multiplied = any(isinstance(it, LinearBase | ParallelLMHead) for _, it in group)
        if not is_multiplied or not all(_is_plain(*it) for it in group):
            continue
        if settings.dense is None and is_torch_faster(layer.weight.dtype, settings.isa):
            continue
        packed = Dense(f"{name}.weight", pack_floats(name, layer.weight.data, settings.options()), layer.weight.dtype)
        method, weight = PackedMethod([packed]), PackedWeight.parameter(packed)
        for _, holder in group:
            holder.quant_method, holder.weight = method, weight


def _is_plain(name: str, layer: Any) -> bool:
    method, weight = layer.quant_method, layer.weight
    # A model may have given the method a step of its own. Convolutions are stored as layers with three dimensions.
    is_stock = type(method) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
    is_stock = is_stock and "process_weights_after_loading" not in vars(method)
    is_matrix = weight.ndim == 2 and weight.numel() > 0 and weight.is_cpu
    is_float = weight.dtype in (torch.bfloat16, torch.float16, torch.float32)
    is_hosts = isinstance(layer, GateLinear) or is_router(name) or _is_read_by_attention(layer)
    return is_stock and is_matrix and is_float and not is_hosts


@register_weight_loader_v2_supported_method
class QuantizedMethod(LinearMethodBase):  # type: ignore[misc]
    """Has vLLM load a quantized layer, and then gives way to a `PackedMethod`."""

    def __init__(self, name: str, form: Form, settings: Settings) -> None:
        self._name, self._form, self._settings = name, form, settings

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        form, inputs, outputs = self._form, input_size_per_partition, output_partition_sizes
        self._inputs, self._outputs, self._dtype = inputs, outputs, params_dtype
        if inputs != input_size:
            form.require_whole(self._name, "inputs", inputs)
        # Only the end of a whole layer may be ragged.
        for size in outputs if sum(outputs) != output_size else outputs[:-1]:
            form.require_whole(self._name, "outputs", size)
        layer.input_size_per_partition, layer.weight_block_size = inputs, form.block
        self._staging = Staging(layer, self._name, "", form)
        loader = extra_weight_attrs["weight_loader"]
        self._staging.create(lambda part: form.shape(part, outputs, inputs), loader, self._wrap)

    def _wrap(self, part: Part, memory: torch.Tensor, loader: Any) -> Any:
        given = {"data": memory, "weight_loader": loader}
        if part.outputs is ALL:
            return parameters.PerTensorScaleParameter(**given)
        input_dim, output_dim = self._form.input_axis % 2, self._form.output_axis % 2
        if part.role == "scales" and self._form.block:
            return parameters.BlockQuantScaleParameter(input_dim=input_dim, output_dim=output_dim, **given)
        packing = {"output_dim": output_dim, "packed_dim": output_dim, "packed_factor": part.outputs}
        if part.inputs is ALL:
            return parameters.PackedColumnParameter(**packing, **given)
        return parameters.PackedvLLMParameter(input_dim=input_dim, **packing, **given)

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        """A tied head has the embeddings' floats, whatever the config says."""
        self._staging.discard()
        layer.quant_method = UnquantizedEmbeddingMethod()
        return layer.quant_method.tie_weights(layer, embed_tokens)

    def process_weights_after_loading(self, layer: Any) -> None:
        tensors, matrices = self._staging.take(), []
        for own, outputs in self._matrices(tensors):
            matrix = self._form.matrix(self._name, own)
            native = _native.Linear(matrix, self._inputs, outputs, self._settings.options())
            matrices.append(Dense(f"{self._name}.weight", native, self._dtype))
        layer.quant_method = PackedMethod(matrices)
        if _is_read_by_attention(layer):
            layer.weight = torch.nn.Parameter(torch.cat([it.floats() for it in matrices]), requires_grad=False)
        elif len(matrices) == 1:
            layer.weight = PackedWeight.parameter(matrices[0])

    def _matrices(self, tensors: dict[Part, torch.Tensor]) -> list[tuple[dict[Part, torch.Tensor], int]]:
        """The tensors and the outputs of each matrix. Projections that vLLM has fused stay one, if they can."""
        total = sum(self._outputs)
        overall = next((part for part in tensors if part.outputs is ALL), None)
        if overall is None or (tensors[overall] == tensors[overall][0]).all():
            return [(self._form.cut(tensors, 0, range(total), self._inputs), total)]
        if overall.role == "scales":
            of_each_row = tensors[overall].repeat_interleave(torch.tensor(self._outputs))
            return [(tensors | {overall: of_each_row[:, None]}, total)]
        # A matrix of NVFP4 has one global scale.
        edges = itertools.pairwise([0, *itertools.accumulate(self._outputs)])
        runs = [range(*it) for it in edges]
        return [(self._form.cut(tensors, index, rows, self._inputs), len(rows)) for index, rows in enumerate(runs)]

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        raise RuntimeError(f"{self._name} is called before its weights have been loaded and packed")
