"""A weight with its scales and other tensors, and the record of it that the native module reads."""

from dataclasses import KW_ONLY, dataclass

from ._arrays import Tensor, borrow, optional
from ._spec import Matrix, count

# In the order in which the native module reads them.
_EXTRAS = ("scales", "zeros", "group_index", "bias", "global_scale", "global_divisor")


@dataclass(frozen=True, eq=False)
class Projection:
    """A weight with the tensors that go with it. For `Experts`, each has the experts along its first dimension.

    The format follows from the types and shapes, which ``docs/formats.md`` lists.

    Args:
        packing: plain, signed, compressed-tensors, awq-gemm, awq-gemv, gptq-v1 or gptq-v2.
        group_size: Inputs that share a scale. Without it, the scales must divide each row evenly.
        block: Outputs and inputs that share a scale of FP8 weights.
        global_scale: What the weights are multiplied by: ModelOpt's `weight_scale_2` for NVFP4, or GGUF's `.scale`.
        global_divisor: Or what they are divided by: compressed-tensors' `weight_global_scale`.
        ggml_type: The name or number of a GGUF type, such as "q4_k". If that is quantized, `weight` is uint8 with
            whole blocks in each row, as the `gguf` package reads it.
    """

    weight: Tensor
    _: KW_ONLY
    scales: Tensor | None = None
    zeros: Tensor | None = None
    group_index: Tensor | None = None
    bias: Tensor | None = None
    packing: str = "plain"
    group_size: int | None = None
    block: tuple[int, int] | None = None
    global_scale: Tensor | None = None
    global_divisor: Tensor | None = None
    ggml_type: str | int | None = None


def matrix(name: str, given: Projection | Tensor, inputs_first: bool) -> Matrix:
    it = given if isinstance(given, Projection) else Projection(given)
    extras = [optional(f"{name}.{key}", getattr(it, key)) for key in _EXTRAS]
    group = None if it.group_size is None else count(f"{name}.group_size", it.group_size)
    block = it.block and (count(f"{name}.block", it.block[0]), count(f"{name}.block", it.block[1]))
    stated = it.ggml_type
    ggml_type = stated if stated is None or isinstance(stated, str) else count(f"{name}.ggml_type", stated)
    return Matrix(borrow(name, it.weight), extras, inputs_first, it.packing, group, block, ggml_type=ggml_type)
