"""The sum of packed experts and a product of low rank, which is not worked out unless someone reads it."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

# What can be asked of the tensor without its values.
_OUTLINE = [getattr(torch.Tensor, it).__get__ for it in ("shape", "dtype", "device", "ndim", "is_cpu")]
_OUTLINE += [torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel]


class Adapted(torch.Tensor):
    """`base + scale * left @ right`, for each expert. Our experts run the two terms side by side.

    Any other use gets the sum, which from then on is the tensor's value.
    """

    base: Any
    left: torch.Tensor
    right: torch.Tensor
    scale: float
    _total: torch.Tensor | None
    _versions: list[int]
    _has_gradients: bool

    @staticmethod
    def fits(base: torch.Tensor, left: Any, right: Any) -> bool:
        factors = left, right
        is_alike = all(type(it) in (torch.Tensor, torch.nn.Parameter) and it.dim() == 3 for it in factors)
        if not is_alike or base.dim() != 3 or any((it.dtype, it.device) != (base.dtype, base.device) for it in factors):
            return False
        experts, rows, columns = base.shape
        return bool(left.shape[:2] == (experts, rows) and right.shape == (experts, left.shape[2], columns))

    @staticmethod
    def __new__(cls, base: Any, left: torch.Tensor, right: torch.Tensor, scale: float) -> "Adapted":
        self: Adapted = torch.Tensor._make_wrapper_subclass(cls, base.shape, dtype=base.dtype, device=base.device)
        # A later write to a factor shows in its version. Tensors of inference mode have none, and are copied.
        self.left, self.right = (it.clone() if it.is_inference() else it for it in (left, right))
        self.base, self.scale, self._total = base, scale, None
        self._versions, self._has_gradients = self._versions_now(), torch.is_grad_enabled()
        return self

    def __init__(self, *arguments: Any) -> None:
        pass

    def _versions_now(self) -> list[int]:
        return [it._version for it in (self.left, self.right) if not it.is_inference()]

    def is_apart(self) -> bool:
        """Whether its value is still that of its terms."""
        return self._total is None and self._versions == self._versions_now()

    def total(self) -> torch.Tensor:
        if self._total is None:
            if not self.is_apart():
                raise RuntimeError(
                    f"a factor of baddbmm on {self.base.packed.name} has changed before its result was read"
                )
            with torch.set_grad_enabled(self._has_gradients):
                self._total = torch.baddbmm(self.base.unpacked(), self.left, self.right, alpha=self.scale)
        return self._total

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _OUTLINE:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        # This comes before autograd, so gradients reach the factors.
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.total, (args, kwargs or {}))
        return func(*args, **kwargs)
