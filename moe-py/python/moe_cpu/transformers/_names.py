"""Which of a checkpoint's tensors belong to which experts, by transformers' own rules for renaming them."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from .._spec import Arrangement

# The conversions that only move an expert's weights about in ways that an `Arrangement` can say.
_PLAIN = {"MergeModulelist", "Concatenate", "Transpose", "Interleave"}
_MATRICES = ("gate_up_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Target:
    """What transformers makes of a tensor."""

    name: str
    converter: Any
    place: int
    """Among the converter's sources."""


class Names:
    def __init__(self, outline: Any, key_mapping: dict[str, str] | None, wrapper: str) -> None:
        """transformers is given the tensors under `wrapper`, without that start."""
        transforms = get_model_conversion_mapping(outline, key_mapping)
        self._renamings = [it for it in transforms if isinstance(it, WeightRenaming)]
        self._converters = [it for it in transforms if isinstance(it, WeightConverter)]
        self._by_pattern = {pattern: it for it in self._converters for pattern in it.source_patterns}
        self._outline, self._state, self._wrapper = outline, outline.state_dict(), wrapper

    def target(self, tensor: str) -> Target:
        """Quantized codes go where their floats would."""
        source = re.sub(r"\.(qweight|weight_packed)$", ".weight", tensor).removesuffix("_blocks")
        source = source.removeprefix(self._wrapper)
        base = self._outline.base_model_prefix
        name, pattern = rename_source_key(source, self._renamings, self._converters, base, self._state)
        if name not in self._state and source in self._state:
            return Target(source, None, 0)
        converter = self._by_pattern.get(pattern)
        return Target(name, converter, converter.source_patterns.index(pattern) if converter else 0)

    def is_used(self, tensor: str) -> bool:
        return self.target(tensor).name in self._state

    def by_module(self, tensors: list[str], modules: list[str]) -> dict[str, dict[str, Target]]:
        """The tensors that go anywhere under each of these modules, with their targets counted from there."""
        # transformers adds or takes off the base model's prefix only where that gives a parameter.
        base = f"{self._outline.base_model_prefix}."
        aliases = {alias: it for it in modules for alias in (base + it, it.removeprefix(base))}
        aliases |= {it: it for it in modules}
        found: dict[str, dict[str, Target]] = defaultdict(dict)
        for tensor in tensors:
            target = self.target(tensor)
            for dot in re.finditer(r"\.", target.name):
                if module := aliases.get(target.name[: dot.start()]):
                    found[module][tensor] = Target(target.name[dot.end() :], target.converter, target.place)
        return found


def arrangement_of(module: Any, members: dict[str, Target], layout: tuple[bool, bool]) -> Arrangement | None:
    """How the files hold a module's experts, or None if it takes transformers to convert them.

    `layout` is whether the module itself has the inputs first, and gate and up interleaved.
    """
    matrices = {name: it for name, it in members.items() if it.name in _MATRICES}
    operations = {type(op).__name__: op for it in matrices.values() if it.converter for op in it.converter.operations}
    if not _PLAIN.issuperset(operations):
        return None
    in_order = sorted(matrices, key=lambda name: (matrices[name].name == "down_proj", matrices[name].place))
    stems = [re.sub(r"(\.weight|\.qweight|\.weight_packed|_blocks)$", "", name) for name in in_order]
    # Quantizers give each expert modules of its own, even where transformers would not read those.
    numbered = [name.rsplit(".", it.name.count(".") + 1)[0] for name, it in members.items() if it.name[0].isdigit()]
    prefixes = {re.sub(r"(\.\d+)?\.\w+$", "", stem) for stem in stems} or set(numbered)
    if len(prefixes) != 1:
        return None
    inputs_first: bool | None = layout[0]
    if transpose := operations.get("Transpose"):
        inputs_first = None if transpose.check_dims else not inputs_first
    names = list(dict.fromkeys(stem.rpartition(".")[2] for stem in stems))
    return Arrangement(
        module=prefixes.pop(),
        count=len(module.down_proj),
        # With fewer, some are missing, and the usual names make the error say which.
        names=names if len(names) >= 2 else [],
        inputs_first=inputs_first,
        is_interleaved=layout[1] != ("Interleave" in operations),
        is_biased=getattr(module, "has_bias", False),
    )
