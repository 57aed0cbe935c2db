"""Tensors of any library, on their way to and from the native module. PyTorch is never imported here."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ._native import Array

Tensor: TypeAlias = Any

# Types that not every library can export. They travel as integers of the same size.
_AS_INTEGERS = {
    "bfloat16": ("int16", "BF16"),
    "float8_e4m3fn": ("uint8", "F8_E4M3"),
    "float8_e5m2": ("uint8", "F8_E5M2"),
    "float8_e8m0fnu": ("uint8", "F8_E8M0"),
    "float4_e2m1fn_x2": ("uint8", "U8"),
    "bool": ("uint8", "U8"),
}


def is_torch(tensor: Tensor) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


@functools.cache
def _torch_bytes(dtype: object) -> str | None:
    """The true type of a PyTorch tensor that has to be exported as bytes."""
    container, stated = _AS_INTEGERS.get(str(dtype).removeprefix("torch."), (None, None))
    return stated if container == "uint8" else None


class _Writable:
    """A read-only array's memory without that flag, since NumPy before 2.1 will not export it otherwise."""

    def __init__(self, array: Tensor) -> None:
        self._owner = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def borrow(name: str, tensor: Tensor) -> Array:
    """View `tensor` in place. `name` is the argument that errors name."""
    if not hasattr(tensor, "__dlpack__"):
        raise TypeError(f"{name}: expected a tensor that has __dlpack__, found {type(tensor).__name__}")
    stated, read_only = None, False
    try:
        if is_torch(tensor):
            torch, stated = sys.modules["torch"], _torch_bytes(tensor.dtype)
            if not tensor.is_cpu:
                raise ValueError(f"{name}: expected a CPU tensor, found one on {tensor.device}")
            if type(tensor) is not torch.Tensor and hasattr(tensor, "unpacked"):  # A `PackedWeight`.
                tensor = tensor.unpacked()
            if tensor.is_neg():
                tensor = tensor.resolve_neg()
            if stated:
                tensor = tensor.detach().view(torch.uint8)
            return Array(torch.utils.dlpack.to_dlpack(tensor), name, stated, of_torch=tensor)
        if isinstance(tensor, np.ndarray) and tensor.dtype.name in _AS_INTEGERS:
            container, stated = _AS_INTEGERS[tensor.dtype.name]
            tensor = tensor.view(container)
        if isinstance(tensor, np.ndarray) and not tensor.flags.writeable:
            tensor, read_only = np.asarray(_Writable(tensor)), True
        try:
            capsule = tensor.__dlpack__(max_version=(1, 0))
        except TypeError:  # A producer from before DLPack 1.0.
            capsule = tensor.__dlpack__()
    except (BufferError, RuntimeError) as error:
        found = getattr(tensor, "dtype", type(tensor).__name__)
        raise TypeError(f"{name}: expected a tensor that DLPack can export, found {found} ({error})") from error
    return Array(capsule, name, stated, read_only)


def optional(name: str, tensor: Tensor | None) -> Array | None:
    return None if tensor is None else borrow(name, tensor)


def dense(name: str, tensor: Tensor) -> Array:
    """As `borrow`, but a tensor with gaps is copied first."""
    if is_torch(tensor) and tensor.layout == sys.modules["torch"].strided:
        tensor = tensor.contiguous()
    elif isinstance(tensor, np.ndarray):
        tensor = np.require(tensor, requirements=["C", "A"])
    return borrow(name, tensor)


def refuse_gradient(name: str, tensor: Tensor) -> None:
    if getattr(tensor, "requires_grad", False) and is_torch(tensor) and sys.modules["torch"].is_grad_enabled():
        raise RuntimeError(f"{name} needs gradients, which moe_cpu cannot compute; call under torch.no_grad()")


def empty(like: Tensor, shape: Sequence[int], dtype: str | None = None) -> Tensor:
    """A new tensor of the library of `like`, and by default of its type. Unknown libraries get NumPy's float32."""
    if is_torch(like):
        torch = sys.modules["torch"]
        return torch.empty(shape, dtype=getattr(torch, dtype) if dtype else like.dtype, device="cpu")
    return np.empty(shape, dtype or (like.dtype if isinstance(like, np.ndarray) else "float32"))


def empty_routing(like: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """New tensors for ids and weights."""
    return empty(like, shape, "int32"), empty(like, shape, "float32")


def integers(name: str, values: Tensor) -> list[int]:
    """The values of a tensor or sequence of integers with one dimension."""
    array = np.asarray(values.tolist() if hasattr(values, "tolist") else values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"{name}: expected integers in one dimension, found {array.dtype} {list(array.shape)}")
    return [int(value) for value in array]
