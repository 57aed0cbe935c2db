"""A tensor that stands for packed weights, so that a host's own modules can hold them. It needs PyTorch."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from . import _operators  # noqa: F401
from ._packed import Packed
from ._tracing import callee, trace

# The rows, columns and type of all that is packed.
_Whole = tuple[int, int, torch.dtype]
_CPU = torch.device("cpu")


class PackedWeight(torch.Tensor):
    """The weight of a dense layer or of some experts, or a view of one. It has no memory of its own.

    `F.linear` and `F.embedding` use the packed weights. Anything else gets them as floats. Views are of this class
    too, so every write is seen.
    """

    packed: Packed
    """Absent from the fake copies that `torch.compile` makes, which have only its `number`."""
    number: torch.Tensor
    _whole: _Whole
    _is_whole: bool
    """Whether it is all that is packed, as a matrix."""
    is_as_packed: bool
    """Whether it is all that is packed, in the shape of the model's parameter."""

    @staticmethod
    def __new__(cls, number: torch.Tensor, whole: _Whole, like: torch.Tensor) -> "PackedWeight":
        """`like` has the view's shape, strides, offset and type."""
        geometry = like.shape, like.stride(), like.storage_offset()
        self: PackedWeight = torch.Tensor._make_wrapper_subclass(cls, *geometry, dtype=like.dtype, device=_CPU)
        self.number, self._whole = number, whole
        self._is_whole = (*geometry, like.dtype) == (whole[:2], (whole[1], 1), 0, whole[2])
        if type(number) is torch.Tensor and number.is_cpu and not torch.compiler.is_compiling():
            self.packed = callee(number)
            is_in_order = like.is_contiguous() and like.storage_offset() == 0
            self.is_as_packed = bool(is_in_order) and (like.shape, like.dtype) == (self.packed.shape, whole[2])
        return self

    def __init__(self, *arguments: Any) -> None:
        pass

    @classmethod
    def parameter(cls, packed: Packed, requires_grad: bool = False) -> torch.nn.Parameter:
        whole = math.prod(packed.shape[:-1]), packed.shape[-1], packed.dtype
        weight = cls(packed.number, whole, torch.empty(packed.shape, dtype=packed.dtype, device="meta"))
        # This is how `Parameter` marks a tensor of another class, without the detached copy that it makes first.
        weight._is_param = True
        return weight.requires_grad_(requires_grad)  # type: ignore[return-value]

    def _view_of(self, floats: torch.Tensor, first: int = 0) -> torch.Tensor:
        """`floats` are the rows from the element `first` on."""
        if self._is_whole:
            return floats
        return floats.view(-1).view(self.dtype).as_strided(self.shape, self.stride(), self.storage_offset() - first)

    def unpacked(self) -> torch.Tensor:
        """An ordinary tensor to read."""
        if not hasattr(self, "packed"):
            rows, columns, dtype = self._whole
            return self._view_of(trace("rows", self.number, [torch.arange(rows)], columns, dtype=dtype))
        # A view as another type counts its elements differently.
        if self.dtype != self.packed.dtype or not self.numel():
            return self._view_of(self.packed.floats())
        first = int(self.storage_offset())
        last = first + sum((size - 1) * stride for size, stride in zip(self.shape, self.stride(), strict=True))
        return self._view_of(*self.packed.floats_around(range(first, last + 1)))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.linear:
                return linear(*args, **kwargs or {})
            if func is torch.baddbmm and args and getattr(args[0], "is_as_packed", False):
                if (result := args[0].packed.plus_product(*args, **kwargs or {})) is not NotImplemented:
                    return result
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # In inference mode, operators such as `to` come whole, although they give a view only at times.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func.is_view:
            return args[0]._view_by(func, args[1:], kwargs)
        if func is torch.ops.aten.embedding.default and isinstance(args[0], cls) and args[0]._is_whole:
            return args[0]._rows(args[1])
        if torch.Tag.inplace_view in func.tags:
            raise NotImplementedError(f"{func} cannot reshape a packed weight in place; assign a new parameter")
        given = dict(zip((it.name for it in func._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(it.name) for it in func._schema.arguments if it.alias_info and it.alias_info.is_write]
        tree_map_only(cls, lambda it: it.packed.hand_over("is written to"), written)
        plain_args, plain_kwargs = tree_map_only(cls, cls.unpacked, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        return written[0] if len(written) == 1 and isinstance(result, torch.Tensor) else result

    def _view_by(self, func: Any, args: Any, kwargs: Any) -> Any:
        rows, columns, dtype = self._whole
        outline = self._view_of(torch.empty((rows, columns), dtype=dtype, device="meta"))
        # A view must be an inference tensor just if its base is.
        with torch.inference_mode(self.is_inference()):
            views = func(outline, *args, **kwargs)
            return tree_map_only(torch.Tensor, lambda it: PackedWeight(self.number, self._whole, it), views)

    def _rows(self, ids: torch.Tensor) -> Any:
        if hasattr(self, "packed"):
            return self.packed.rows(ids)
        return trace("rows", self.number, [ids], self._whole[1], dtype=self.dtype)

    # With these two, `torch.compile` can trace it.

    def __tensor_flatten__(self) -> Any:
        return ["number"], (self._whole, self.dtype, self.storage_offset())

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, shape: Any, strides: Any) -> "PackedWeight":
        whole, dtype, offset = context
        outline = torch.empty(whole[:2], dtype=whole[2], device="meta").view(-1).view(dtype)
        return PackedWeight(inner["number"], whole, outline.as_strided(shape, strides, offset))

    # What follows reaches a tensor's memory without an operator.

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        """The object itself turns into an ordinary parameter."""
        if values is not self:
            torch.utils.swap_tensors(self, torch.nn.Parameter(values.detach(), self.requires_grad))

    def _exposed(self) -> torch.Tensor:
        """No write to memory that has been given out could be seen, so those floats become the weights."""
        self.packed.hand_over("has given out its memory")
        return self.unpacked()

    def numpy(self, *, force: bool = False) -> Any:
        return self._exposed().numpy()

    def data_ptr(self) -> int:
        return self._exposed().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        # The compiler asks only to tell which tensors share memory.
        is_traced = not hasattr(self, "packed") or torch.compiler.is_compiling()
        return super().untyped_storage() if is_traced else self._exposed().untyped_storage()

    def __dlpack__(self, **keywords: Any) -> Any:
        return self._exposed().__dlpack__(**keywords)

    def tolist(self) -> Any:
        return self.unpacked().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.unpacked()})" if hasattr(self, "packed") else f"PackedWeight({self._whole})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        """A copy shares the packed weights, but not what is written to either."""
        if self.packed.is_changed or not self.is_as_packed:
            return self._ordinary()
        copy = PackedWeight.parameter(self.packed.copy(self.dtype), self.requires_grad)
        return copy if isinstance(self, torch.nn.Parameter) else copy.detach()

    def _ordinary(self) -> torch.Tensor:
        values = self.unpacked().clone()
        return torch.nn.Parameter(values, self.requires_grad) if isinstance(self, torch.nn.Parameter) else values


def linear(input: torch.Tensor, weight: Any, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`F.linear`, on packed weights unless it has to give gradients."""
    is_packed = type(weight) is PackedWeight and weight._is_whole
    if not is_packed or (torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad)):
        with torch._C.DisableTorchFunctionSubclass():
            return F.linear(input, weight, bias)
    # The first question is much the cheaper.
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled("cpu"):
        input = input.to(torch.get_autocast_dtype("cpu"))
    if torch.compiler.is_dynamo_compiling() or not hasattr(weight, "packed"):
        output: torch.Tensor = trace("linear", weight.number, [input], weight._whole[0])
    else:
        output = weight.packed.linear(input)
    if bias is not None:
        output.add_(bias)
    return output
