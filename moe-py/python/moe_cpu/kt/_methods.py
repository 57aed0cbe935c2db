"""What kt-kernel's names of methods stand for."""

from dataclasses import dataclass
from typing import NoReturn

from .. import _native


@dataclass(frozen=True)
class Method:
    formats: tuple[str, ...] | None
    """The packed formats that it stands for, or None for any in GGUF."""
    quantize: str | None = None
    """What float weights become as they load."""


METHODS = {
    "BF16": Method(("bf16", "f16", "f32")),
    "FP8": Method(("fp8",)),
    "FP8_PERCHANNEL": Method(("fp8",)),
    "RAWINT4": Method(("k2",)),
    "GPTQ_INT4": Method(("awq",)),
    "AWQ": Method(("awq",)),
    "MXFP4": Method(("mxfp4",)),
    "NVFP4": Method(("nvfp4",)),
    "MXFP8": Method(("mxfp8",)),
    "LLAMAFILE": Method(None),
    "AMXINT8": Method(("int8",), "int8"),
    "AMXINT4": Method(("k2",), "int4"),
}
# For each method that has export in kt-kernel, the type in which that writes scales.
_EXPORTED_SCALES = {
    "BF16": None,
    "FP8": "F32",
    "FP8_PERCHANNEL": "F32",
    "RAWINT4": "BF16",
    "MXFP4": "BF16",
    "NVFP4": "BF16",
    "MXFP8": "F8_E8M0",
}


def lacks(option: str, why: str) -> NoReturn:
    raise NotImplementedError(f"{option}: moe_cpu.kt does not support {why}")


def check_name(method: str) -> None:
    if method not in METHODS:
        lacks(f"method={method!r}", f"it; the methods are {', '.join(METHODS)}")


def check_fit(method: str, experts: _native.Experts, is_gguf: bool) -> None:
    formats = METHODS[method].formats
    # A quantizer may have left some projections in another format.
    fits = is_gguf if formats is None else not set(formats).isdisjoint(experts.formats)
    if not fits:
        where = "in GGUF, for LLAMAFILE" if is_gguf else "not in GGUF" if formats is None else ""
        raise ValueError(f"method: {method} does not fit these weights, which are {experts.formats} {where}".strip())


def exported_scales(method: str, experts: _native.Experts) -> str | None:
    """The type of scales in the host's buffers. Their size is not told, so any other format is refused."""
    formats = METHODS[method].formats or ()
    if method not in _EXPORTED_SCALES or experts.formats != list(formats[:1]):
        what = f"weight export of {' and '.join(experts.formats)} under {method}"
        lacks("submit_write_weight_scale_to_buffer", f"{what}; set --kt-gpu-prefill-token-threshold to 0")
    return _EXPORTED_SCALES[method]
