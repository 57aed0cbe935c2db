"""The plug-in's environment variables, which reach all of vLLM's processes."""

import os
from dataclasses import dataclass

from .. import _native
from .._options import Options


def flag(name: str) -> bool | None:
    """None if it is unset or empty."""
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{name}: expected 0 or 1, found {value!r}")
    return value == "1" if value else None


@dataclass(frozen=True)
class Settings:
    precision: str
    isa: str
    dense: bool | None
    """Whether to take dense layers. None takes those that PyTorch does not run faster."""

    @classmethod
    def from_environment(cls) -> "Settings":
        precision = os.environ.get("MOE_PRECISION") or "accurate"
        isa = os.environ.get("MOE_ISA") or "auto"
        try:
            Options(threads=1, precision=precision, isa=isa).resolve()
        except ValueError as error:
            raise ValueError(f"MOE_PRECISION={precision} MOE_ISA={isa}: {error}") from None
        return cls(precision, isa, flag("MOE_DENSE"))

    def options(self) -> _native.Options:
        """With no threads named, layers run on the worker's own OpenMP team."""
        return Options(precision=self.precision, isa=self.isa).resolve()
