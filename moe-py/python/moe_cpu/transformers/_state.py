"""A checkpoint's tensors other than the routed experts, as floats."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from .. import _native
from .._arrays import borrow
from ._names import Names


def dense_state(
    checkpoint: _native.Model, tensors: list[str], names: Names, dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    files = {name: checkpoint.folder / file for name, file in checkpoint.tensors().items()}
    # Those without a dot are of tensors that hold all experts.
    of_codes, of_scales, others = ([it[1:] for it in kind if it.startswith(".")] for kind in checkpoint.suffixes())
    opened: dict[Path, Any] = {}

    def read(name: str) -> torch.Tensor:
        if files[name] not in opened:
            opened[files[name]] = safe_open(files[name], "pt")
        tensor: torch.Tensor = opened[files[name]].get_tensor(name)
        return tensor

    def is_quantized(stem: str) -> bool:
        codes = [name for suffix in of_codes if (name := f"{stem}.{suffix}") in files]
        scaled = codes and any(f"{stem}.{suffix}" in files for suffix in of_scales)
        return bool(scaled) and (read(codes[0]).element_size() == 1 or not read(codes[0]).is_floating_point())

    state = {}
    for name in tensors:
        stem, _, suffix = name.rpartition(".")
        # The experts of multi-token-prediction layers are many, and transformers has no use for them.
        if ".experts." in name and not names.is_used(name) and not names.is_used(f"{stem}.weight"):
            continue
        if suffix not in of_codes + of_scales + others or not is_quantized(stem):
            state[name] = read(name)
        elif suffix in of_codes:
            stated = [read(f"{stem}.weight_shape").tolist()] if f"{stem}.weight_shape" in files else []
            state[f"{stem}.weight"] = _expand(checkpoint, stem, stated or _shapes(suffix, read(name))).to(dtype)
    return state


def _shapes(suffix: str, codes: torch.Tensor) -> Iterator[tuple[int, int]]:
    """The shapes that these codes can stand for. The other tensors fit only one."""
    (first, second), size = codes.shape, codes.element_size()
    if suffix == "qweight":
        yield from ((8 * second, first), (second, 8 * first), (second, 4 * first))
    yield from ((first, second * size), (first, 2 * second * size))


def _expand(checkpoint: _native.Model, stem: str, shapes: Any) -> torch.Tensor:
    errors = []
    for shape in shapes:
        weight = torch.empty(shape, dtype=torch.float32)
        try:
            checkpoint.dequantize(stem, borrow(stem, weight))
            return weight
        except ValueError as error:
            errors.append(error)
    raise errors[0]
