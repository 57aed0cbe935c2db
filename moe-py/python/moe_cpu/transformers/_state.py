"""A checkpoint's tensors other than the routed experts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from .. import _native
from .._arrays import borrow
from ._names import Names


class Tensors:
    """A *stem* is what the names of a projection's tensors share."""

    def __init__(self, checkpoint: _native.Model) -> None:
        self.checkpoint = checkpoint
        self._files = {name: checkpoint.folder / file for name, file in checkpoint.tensors().items()}
        # Those without a dot are of tensors that hold all experts.
        kinds = ([it[1:] for it in kind if it.startswith(".")] for kind in checkpoint.suffixes())
        self.of_codes, self._of_scales, others = kinds
        self._suffixes = self.of_codes + self._of_scales + others
        self._opened: dict[Path, Any] = {}

    def read(self, name: str) -> torch.Tensor:
        file = self._files[name]
        if file not in self._opened:
            self._opened[file] = safe_open(file, "pt")
        tensor: torch.Tensor = self._opened[file].get_tensor(name)
        return tensor

    def float_type(self) -> torch.dtype:
        """That of the first tensor of 16-bit or wider floats, which is a model's own type if its config has none."""
        types = (self.read(name).dtype for name in self._files)
        return next((it for it in types if it.is_floating_point and it.itemsize > 1), torch.get_default_dtype())

    def is_quantized(self, stem: str) -> bool:
        codes = [name for suffix in self.of_codes if (name := f"{stem}.{suffix}") in self._files]
        if not codes or not any(f"{stem}.{suffix}" in self._files for suffix in self._of_scales):
            return False
        tensor = self.read(codes[0])
        return tensor.element_size() == 1 or not tensor.is_floating_point()

    def as_floats(self, tensors: list[str], packed: set[str], names: Names, dtype: torch.dtype) -> dict[str, Any]:
        """Quantized weights are expanded to `dtype`. Of the `packed` stems, only a bias is left."""
        state = {}
        for name in tensors:
            stem, _, suffix = name.rpartition(".")
            # The experts of multi-token-prediction layers are many, and transformers has no use for them.
            if ".experts." in name and not names.is_used(name) and not names.is_used(f"{stem}.weight"):
                continue
            if suffix in self._suffixes and stem in packed:
                continue
            if suffix not in self._suffixes or not self.is_quantized(stem):
                state[name] = self.read(name)
            elif suffix in self.of_codes:
                state[f"{stem}.weight"] = self._expand(stem, suffix).to(dtype)
        return state

    def _expand(self, stem: str, suffix: str) -> torch.Tensor:
        stated = [self.read(f"{stem}.weight_shape").tolist()] if f"{stem}.weight_shape" in self._files else []
        errors = []
        for shape in stated or _shapes(suffix, self.read(f"{stem}.{suffix}")):
            weight = torch.empty(shape, dtype=torch.float32)
            try:
                self.checkpoint.dequantize(stem, borrow(stem, weight))
                return weight
            except ValueError as error:
                errors.append(error)
        raise errors[0]


def placeholder(parameter: torch.Tensor) -> torch.Tensor:
    """One zero, stretched to the shape of a parameter whose weights we read ourselves."""
    return torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)


def _shapes(suffix: str, codes: torch.Tensor) -> Iterator[tuple[int, int]]:
    """The shapes that these codes can stand for. The other tensors fit only one."""
    (first, second), size = codes.shape, codes.element_size()
    if suffix == "qweight":
        yield from ((8 * second, first), (second, 8 * first), (second, 4 * first))
    yield from ((first, second * size), (first, 2 * second * size))
