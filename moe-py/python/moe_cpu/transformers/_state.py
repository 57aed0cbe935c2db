"""A checkpoint's tensors other than the routed experts, as floats."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from .. import _native
from .._arrays import borrow

_ROUTED = re.compile(r"(^|\.)layers\.\d+\.\w+\.(experts\.|input_linear\.|output_linear\.)")
_CODES = ("weight", "qweight", "weight_packed")
_SCALES = ("weight_scale_inv", "weight_scale", "scales", "scale")
_OTHERS = ("qzeros", "weight_zero_point", "g_idx", "weight_g_idx", "weight_shape", "input_scale", "input_zero_point")


def dense_state(folder: Path, checkpoint: _native.Model, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    files = {name: folder / file for name, file in checkpoint.tensors().items()}
    opened: dict[Path, Any] = {}

    def read(name: str) -> torch.Tensor:
        if files[name] not in opened:
            opened[files[name]] = safe_open(files[name], "pt")
        tensor: torch.Tensor = opened[files[name]].get_tensor(name)
        return tensor

    def is_quantized(stem: str) -> bool:
        codes = [name for suffix in _CODES if (name := f"{stem}.{suffix}") in files]
        scaled = codes and any(f"{stem}.{suffix}" in files for suffix in _SCALES)
        return bool(scaled) and (read(codes[0]).element_size() == 1 or not read(codes[0]).is_floating_point())

    state = {}
    for name in files:
        stem, _, suffix = name.rpartition(".")
        if _ROUTED.search(name) and ".shared_mlp." not in name:
            continue
        if suffix not in _CODES + _SCALES + _OTHERS or not is_quantized(stem):
            state[name] = read(name)
        elif suffix in _CODES:
            stated = [read(f"{stem}.weight_shape").tolist()] if f"{stem}.weight_shape" in files else []
            state[f"{stem}.weight"] = _expand(checkpoint, stem, stated or _shapes(suffix, read(name))).to(dtype)
    return state


def _shapes(suffix: str, codes: torch.Tensor) -> Iterator[tuple[int, int]]:
    """The shapes that these codes can stand for. The other tensors fit only one."""
    (first, second), size = codes.shape, codes.element_size()
    if suffix == "qweight":
        yield from ((8 * second, first), (second, 8 * first))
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
