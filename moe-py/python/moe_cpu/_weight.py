"""A tensor that stands for packed weights, so that a host's own modules can hold them. It needs PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from ._dense import Dense
from ._tracing import CALLEES, trace

# The outputs, inputs and type of a whole matrix.
_Whole = tuple[int, int, torch.dtype]
_CPU = torch.device("cpu")


class PackedWeight(torch.Tensor):
    """A dense layer's weight, or a view of it. It has no memory of its own.

    `F.linear` and `F.embedding` use the packed weights. Anything else gets them as floats. Views are of this class
    too, so every write is seen.
    """

    packed: Dense
    """Absent from the fake copies that `torch.compile` makes, which have only its `number`."""
    number: torch.Tensor
    _whole: _Whole
    _is_whole: bool

    @staticmethod
    def __new__(cls, number: torch.Tensor, whole: _Whole, like: torch.Tensor) -> "PackedWeight":
        """`like` has the view's shape, strides, offset and type."""
        geometry = like.shape, like.stride(), like.storage_offset()
        self: PackedWeight = torch.Tensor._make_wrapper_subclass(cls, *geometry, dtype=like.dtype, device=_CPU)
        self.number, self._whole = number, whole
        self._is_whole = (*geometry, like.dtype) == (whole[:2], (whole[1], 1), 0, whole[2])
        if type(number) is torch.Tensor and number.is_cpu and not torch.compiler.is_compiling():
            self.packed = CALLEES[int(number)]  # type: ignore[assignment]
        return self

    def __init__(self, *arguments: Any) -> None:
        pass

    @classmethod
    def parameter(cls, packed: Dense) -> torch.nn.Parameter:
        shape = packed.out_features, packed.in_features
        weight = cls(packed.number, (*shape, packed.dtype), torch.empty(shape, dtype=packed.dtype, device="meta"))
        return torch.nn.Parameter(weight, requires_grad=False)

    def _view_of(self, floats: torch.Tensor) -> torch.Tensor:
        if self._is_whole:
            return floats
        return floats.view(-1).view(self.dtype).as_strided(self.shape, self.stride(), self.storage_offset())

    def unpacked(self, keep: bool = False) -> torch.Tensor:
        """An ordinary tensor to read. With `keep`, its memory lasts as long as the layer."""
        if hasattr(self, "packed"):
            return self._view_of(self.packed.floats(keep))
        outputs, inputs, dtype = self._whole
        return self._view_of(trace("rows", self.number, [torch.arange(outputs)], inputs, dtype=dtype))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.linear:
                return linear(*args, **kwargs or {})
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
        tree_map_only(cls, lambda it: it.packed.prepare_for_change(), written)
        plain_args, plain_kwargs = tree_map_only(cls, cls.unpacked, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        return written[0] if len(written) == 1 and isinstance(result, torch.Tensor) else result

    def _view_by(self, func: Any, args: Any, kwargs: Any) -> Any:
        outputs, inputs, dtype = self._whole
        outline = self._view_of(torch.empty((outputs, inputs), dtype=dtype, device="meta"))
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

    def numpy(self, *, force: bool = False) -> Any:
        array = self.unpacked().numpy()
        # A write to it could not be seen.
        array.flags.writeable = self.packed.is_changed
        return array

    def tolist(self) -> Any:
        return self.unpacked().tolist()

    def data_ptr(self) -> int:
        return self.unpacked(keep=True).data_ptr()

    def __dlpack__(self, **keywords: Any) -> Any:
        return self.unpacked().clone().__dlpack__(**keywords)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.unpacked()})" if hasattr(self, "packed") else f"PackedWeight({self._whole})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        """A copy shares the packed weights, but not what is written to either."""
        if self.packed.is_changed or not self._is_whole:
            return self._ordinary()
        packed = Dense(self.packed.name, self.packed._native, self.dtype)
        copy = PackedWeight.parameter(packed).requires_grad_(self.requires_grad)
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
