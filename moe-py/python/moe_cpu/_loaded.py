"""What every kind of loaded layer tells of itself."""

import warnings

from . import _native


class Loaded:
    """What is known of packed weights."""

    nbytes: int
    """Bytes of packed weights."""
    isa: str
    """The instruction set that runs."""
    weight_error: float | None
    """If the weights were quantized at load, the relative L2 error that this caused in them."""
    cache_notes: list[str]
    """A line for each hit, migration or miss of the cache."""

    def _describe(self, native: _native.Experts | _native.Layer | _native.Linear) -> None:
        *facts, failure = native.facts()
        vars(self).update(zip(("nbytes", "isa", "weight_error", "cache_notes"), facts, strict=True))
        if failure:
            warnings.warn(f"cache not saved: {failure}", RuntimeWarning, stacklevel=3)
