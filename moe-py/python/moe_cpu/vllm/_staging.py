"""The parameters that vLLM fills from a checkpoint, cut for this rank. They last only until they are packed."""

import functools
import math
import mmap
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from ._forms import ALL, Form, Part

# Tensors that only matter to those who quantize activations, or that repeat a shape.
_UNUSED = ("input_scale", "input_global_scale", "input_zero_point", "weight_shape")
_SCALES = (torch.bfloat16, torch.float16, torch.float32)

Wrap = Callable[[Part, torch.Tensor, Any], torch.nn.Parameter]
"""Makes a parameter of a part's memory and its loader, with the attributes that tell vLLM how to cut it."""


def _allocate(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Its own mapping goes back to the system when it is freed, which tcmalloc's memory would not."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    # All ones are a NaN in every float type, so packing refuses whatever the checkpoint has left unfilled.
    return torch.frombuffer(memory, dtype=torch.uint8).fill_(0xFF).view(dtype).view(shape)


def _ignore(*arguments: Any, **keywords: Any) -> bool:
    return True


class Staging:
    """The tensors of one of a layer's matrices. Each is the parameter `start` + its suffix."""

    def __init__(self, layer: Any, name: str, start: str, form: Form) -> None:
        self._layer, self._start, self._form = layer, start, form
        self.name = f"{name}.{start}".rstrip("._")
        self._loads = Counter[Part]()
        self._keys: list[str] = []

    def create(self, shape_of: Callable[[Part], tuple[int, ...]], loader: Any, wrap: Wrap) -> None:
        for part in self._form.parts:
            memory = _allocate(shape_of(part), part.dtype or torch.bfloat16)
            self._register(part.suffix, wrap(part, memory, self._checking(part, loader)))
        for suffix in _UNUSED if len(self._form.parts) > 1 else ():
            parameter: Any = torch.nn.Parameter(torch.empty(0), requires_grad=False)
            parameter.weight_loader = functools.wraps(loader)(functools.partial(_ignore))
            self._register(suffix, parameter)

    def _register(self, suffix: str, parameter: torch.nn.Parameter) -> None:
        self._keys.append(self._start + suffix)
        self._layer.register_parameter(self._keys[-1], parameter)

    def _checking(self, part: Part, loader: Any) -> Any:
        @functools.wraps(loader)
        def load(param: Any, loaded_weight: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
            result = loader(param, self._conform(part, param, loaded_weight), *arguments, **keywords)
            self._loads[part] += result is not False  # That is for an expert of another rank.
            return result

        return load

    def _conform(self, part: Part, parameter: Any, stored: torch.Tensor) -> torch.Tensor:
        """A checkpoint's tensor as it is to be copied. vLLM's `copy_` would convert anything without a word."""
        if part.inputs is ALL and part.outputs == 1 and stored.ndim == 1:
            stored = stored.unsqueeze(self._form.input_axis)
        if part.dtype is None and stored.dtype == torch.float8_e8m0fnu:
            stored = stored.float()
        if stored.dtype == parameter.dtype:
            return stored
        if stored.dtype in _SCALES and part.dtype is None:
            # Scales keep the type that they are stored in, or F32 if that varies.
            dtype = torch.float32 if self._loads[part] else stored.dtype
            if parameter.dtype != dtype:
                parameter.data = _allocate(parameter.shape, dtype).copy_(parameter.data)
            return stored
        if stored.dtype in _SCALES and part.dtype in _SCALES:
            return stored
        if part.dtype == torch.uint8 and stored.dtype in (torch.int8, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2):
            return stored.view(torch.uint8)
        raise ValueError(
            f"{self.name}: {part.suffix}: expected {part.dtype or 'floats'}, as the config says {self._form.name}, "
            f"found {stored.dtype}"
        )

    def take(self) -> dict[Part, torch.Tensor]:
        """The filled tensors, which the layer gives up."""
        tensors = {part: getattr(self._layer, self._start + part.suffix).data for part in self._form.parts}
        self.discard()
        # Integers have no NaN to show a gap, but they come as often as their scales.
        expected = max((self._loads[it] for it in tensors if it.role == "scales" and it.outputs is not ALL), default=0)
        for part in [it for it in tensors if it.role in ("weight", "zeros") and self._loads[it] < expected]:
            if part.role != "zeros" or not self._form.is_symmetric or self._loads[part]:
                found = self._loads[part]
                raise ValueError(
                    f"{self.name}: expected {part.suffix} {expected} times in the checkpoint, found {found}"
                )
            del tensors[part]
        return tensors

    def discard(self) -> None:
        for key in self._keys:
            delattr(self._layer, key)
