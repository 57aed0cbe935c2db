"""A host's dense layers on our kernels: which to take, and what holds their weights. It needs PyTorch."""

import re
import warnings

import torch
import torch.nn.functional as F

from . import _native, _operators  # noqa: F401
from ._arrays import borrow
from ._calls import LinearCall
from ._loaded import Loaded
from ._projection import matrix
from ._tracing import is_tracing, trace

_ROUTER = re.compile(r"(^|\.)(gate|router|wg|shared_expert_gate)(\.|$)")


def is_router(name: str) -> bool:
    """Whether a module chooses or weighs experts. Those stay the host's, since rounding there can turn a choice."""
    return _ROUTER.search(name) is not None


def is_torch_faster(dtype: torch.dtype, isa: str) -> bool:
    """Whether floats of this type are better left to PyTorch, as wherever it has wide instructions for them."""
    capability = torch.backends.cpu.get_cpu_capability()
    if isa == "portable" or capability not in ("AVX2", "AVX512"):
        return True
    # oneDNN's answers follow ONEDNN_MAX_CPU_ISA. For BF16 it also says yes where it has to emulate the product.
    if dtype == torch.bfloat16:
        return bool(torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    if dtype == torch.float16:
        return capability == "AVX512" and bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    return capability == "AVX512" or dtype != torch.float32


def pack_floats(name: str, weight: torch.Tensor, options: _native.Options) -> _native.Linear:
    outputs, inputs = weight.shape
    return _native.Linear(matrix(name, weight, inputs_first=False), inputs, outputs, options)


class Dense(LinearCall, Loaded):
    """A packed matrix that a host may also read as floats of `dtype`, or change."""

    def __init__(self, name: str, native: _native.Linear, dtype: torch.dtype) -> None:
        super().__init__(native)
        self._describe(native)
        self.name, self.dtype = name, dtype
        self.is_changed = False
        """Whether the floats have been written to, so that they alone are right."""
        self._floats: torch.Tensor | None = None
        self._has_been_read = False

    def floats(self, keep: bool = False) -> torch.Tensor:
        """The weights, [outputs, inputs]. From the second reading on they are kept, as each step may read them."""
        if self._floats is not None:
            return self._floats
        # One that is made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            floats = torch.empty(self._native.shape, dtype=self.dtype, device="cpu")
        self.rows(torch.arange(self.out_features, device="cpu"), floats)
        if keep or self._has_been_read:
            self._floats = floats
        self._has_been_read = True
        return floats

    def prepare_for_change(self) -> None:
        if not self.is_changed:
            warnings.warn(f"{self.name} is written to, so PyTorch runs it from now on", RuntimeWarning, stacklevel=4)
            self.floats(keep=True)
            self.is_changed = True
            self._withdraw_shortcut()

    def linear(self, x: torch.Tensor, output: torch.Tensor | None = None) -> torch.Tensor:
        if not self.is_changed:
            result: torch.Tensor = LinearCall.linear(self, x, output)
            return result
        result = F.linear(x, self.floats().to(x.dtype))
        return result if output is None else output.copy_(result)

    def rows(self, ids: torch.Tensor, output: torch.Tensor | None = None) -> torch.Tensor:
        """The weights of these outputs, which is a lookup in tied embeddings."""
        if is_tracing():
            result: torch.Tensor = trace("rows", self.number, [ids], self.in_features, output, self.dtype)
            return result
        if output is None:
            output = torch.empty((*ids.shape, self.in_features), dtype=self.dtype, device="cpu")
        if self._floats is not None:
            return output.copy_(F.embedding(ids, self._floats))
        self._native.rows(borrow("ids", ids), borrow("output", output))
        return output
