"""A host's dense layers on our kernels: which to take, and what holds their weights. It needs PyTorch."""

import re

import torch

from . import _native, _operators  # noqa: F401
from ._arrays import borrow
from ._calls import LinearCall
from ._loaded import Loaded
from ._packed import Packed, new_floats
from ._projection import matrix
from ._tracing import is_tracing, trace

_ROUTER = re.compile(r"(^|\.)(gate|router|wg|shared_expert_gate)(\.|$)")


def is_router(name: str) -> bool:
    """Whether a module chooses or weighs experts. Those stay the host's, since rounding there can turn a choice."""
    return _ROUTER.search(name) is not None


def has_wide_instructions(dtype: torch.dtype) -> bool:
    """Whether PyTorch multiplies floats of this type about as fast as this CPU can."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability not in ("AVX2", "AVX512"):
        return True
    # oneDNN's answers follow ONEDNN_MAX_CPU_ISA. For BF16 it also says yes where it has to emulate the product.
    if dtype == torch.bfloat16:
        return bool(torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    if dtype == torch.float16:
        return capability == "AVX512" and bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    return capability == "AVX512" or dtype != torch.float32


def is_torch_faster(dtype: torch.dtype, isa: str) -> bool:
    """Whether floats of this type are better left to PyTorch.

    Our kernels are ahead on AVX2 and AVX-512. Beside PyTorch's on AMX and on AVX-512 FP16, they are untimed.
    """
    if isa == "portable" or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return True
    if dtype == torch.bfloat16:
        return has_wide_instructions(dtype) and bool(torch.cpu._is_amx_tile_supported())
    return dtype != torch.float32 and has_wide_instructions(dtype)


def pack_floats(name: str, weight: torch.Tensor, options: _native.Options) -> _native.Linear:
    outputs, inputs = weight.shape
    return _native.Linear(matrix(name, weight, inputs_first=False), inputs, outputs, options)


class Dense(LinearCall, Packed, Loaded):
    """The packed weight of a dense layer."""

    def __init__(self, name: str, native: _native.Linear, dtype: torch.dtype) -> None:
        super().__init__(native)
        self._describe(native)
        self.name, self.shape, self.dtype = name, native.shape, dtype
        self._has_been_read = False

    def floats(self) -> torch.Tensor:
        """From the second reading on they are kept, as each step may read them."""
        if self._floats is not None:
            return self._floats
        floats = self.rows(torch.arange(self.out_features, device="cpu"), new_floats(self.shape, self.dtype))
        if self._has_been_read:
            self._floats = floats
        self._has_been_read = True
        return floats

    def copy(self, dtype: torch.dtype) -> "Dense":
        return Dense(self.name, self._native, dtype)

    def held_bytes(self) -> dict[int, int]:
        return super().held_bytes() | {id(self._native): self.nbytes}

    def hand_over(self, cause: str | None) -> None:
        super().hand_over(cause)
        self._withdraw_shortcut()

    def linear(self, x: torch.Tensor, output: torch.Tensor | None = None) -> torch.Tensor:
        result: torch.Tensor = (Packed if self.is_changed else LinearCall).linear(self, x, output)
        return result

    def rows(self, ids: torch.Tensor, output: torch.Tensor | None = None) -> torch.Tensor:
        """The weights of these outputs, which is a lookup in tied embeddings."""
        if is_tracing():
            result: torch.Tensor = trace("rows", self.number, [ids], self.in_features, output, self.dtype)
            return result
        if self._floats is not None:
            return super().rows(ids, output)
        if output is None:
            output = torch.empty((*ids.shape, self.in_features), dtype=self.dtype, device="cpu")
        self._native.rows(borrow("ids", ids), borrow("output", output))
        return output
