"""What `load` does about a model's dense layers. They stay the model's own modules, and get packed weights."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import _native
from .._dense import Dense, is_router, is_torch_faster, pack_floats
from .._weight import PackedWeight
from ._modules import PackedLinear
from ._names import Names
from ._state import Tensors, placeholder

# Layers of one module that are called with the same input. Each joins the first of these that fits.
_SIBLINGS = [
    ("q_proj", "k_proj", "v_proj"),
    ("q_proj", "k_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("q_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
]


class DensePlan:
    def __init__(self, dense: str, quantize: str | None, isa: str, options: _native.Options) -> None:
        if dense not in ("auto", "moe_cpu", "torch"):
            raise ValueError(f"dense: expected auto, moe_cpu or torch, found {dense!r}")
        if quantize not in (None, "int8", "int4"):
            raise ValueError(f"quantize_dense: expected int8 or int4, found {quantize!r}")
        if quantize and dense == "torch":
            raise ValueError('quantize_dense: expected None with dense="torch", which leaves those layers as floats')
        self._dense, self._quantizes, self._isa = dense, quantize is not None, isa
        self._as_stored, self._for_floats = options.quantizing(None), options.quantizing(quantize)
        self._layers: list[str] = []
        # For each layer that is packed straight from the files: its stem there, and its options.
        self._stored: dict[str, tuple[str, _native.Options]] = {}

    def _takes_floats(self, dtype: torch.dtype) -> bool:
        return self._dense == "moe_cpu" or self._quantizes or not is_torch_faster(dtype, self._isa)

    def locate(self, outline: Any, experts: list[str], files: Tensors, tensors: list[str], names: Names) -> set[str]:
        """Find the layers outside the modules of `experts`. Return the stems among `tensors` that we read ourselves."""
        if self._dense != "torch":
            self._layers = list(_plain_layers(outline, experts))
        targets = {it: names.target(it) for it in tensors if it.rpartition(".")[2] in files.of_codes}
        readers = self._readers(outline, {it.name for it in targets.values()})
        for tensor, target in targets.items():
            if target.converter or target.name not in readers:
                continue
            stem, wanted, found = tensor.rpartition(".")[0], outline.get_parameter(target.name), files.read(tensor)
            if files.is_quantized(stem):
                self._stored[readers[target.name]] = stem, self._as_stored
            elif (found.dtype, found.shape) == (wanted.dtype, wanted.shape) and self._takes_floats(wanted.dtype):
                self._stored[readers[target.name]] = stem, self._for_floats
        return {stem for stem, _ in self._stored.values()}

    def _readers(self, outline: Any, stored: set[str]) -> dict[str, str]:
        """The layer that each parameter's tensors can be packed for, without transformers seeing their values."""
        source_of = outline.all_tied_weights_keys
        ties = Counter([*source_of, *source_of.values()])
        readers = {}
        for name in self._layers:
            weight = f"{name}.weight"
            if weight not in ties:
                readers[weight] = name
            # A head that is all that is tied to the embeddings. If it is stored too, transformers compares the two.
            elif weight in source_of and ties[source_of[weight]] == 1 and weight not in stored and not self._quantizes:
                if isinstance(outline.get_submodule(source_of[weight].rpartition(".")[0]), torch.nn.Embedding):
                    readers[source_of[weight]] = name
        return readers

    def placeholders(self, outline: Any) -> dict[str, torch.Tensor]:
        """By their names in the checkpoint, so that transformers renames them as it would the real ones."""
        weights = {f"{stem}.weight": outline.get_submodule(name).weight for name, (stem, _) in self._stored.items()}
        return {name: placeholder(weight) for name, weight in weights.items()}

    def replace(self, model: Any, checkpoint: _native.Model) -> None:
        """Give packed weights to the loaded model's layers, and to any embeddings that are tied to those."""
        holders = WeakIdKeyDictionary()
        for module in model.modules():
            for key, parameter in module.named_parameters(recurse=False):
                holders.setdefault(parameter, []).append((module, key))
        by_parent = defaultdict(list)
        for name in self._layers:
            by_parent[name.rpartition(".")[0]].append(name)
        for parent, names in by_parent.items():
            packed = {name: native for name in names if (native := self._pack(name, model, checkpoint))}
            # Across an encoder and a decoder, q has another input than k and v.
            if not model.config.is_encoder_decoder:
                _join(parent, packed)
            for name, native in packed.items():
                self._install(name, model.get_submodule(name), native, holders)

    def _pack(self, name: str, model: Any, checkpoint: _native.Model) -> _native.Linear | None:
        weight = model.get_submodule(name).weight
        if name in self._stored:
            stem, options = self._stored[name]
            return checkpoint.linear(stem, weight.shape[1], weight.shape[0], options)
        if isinstance(weight, PackedWeight) or not weight.is_cpu or not self._takes_floats(weight.dtype):
            return None
        return pack_floats(f"{name}.weight", weight, self._for_floats)

    def _install(self, name: str, layer: Any, native: _native.Linear, holders: Any) -> None:
        packed = Dense(f"{name}.weight", native, layer.weight.dtype)
        weight = PackedWeight.parameter(packed)
        if not layer.weight.is_cpu:  # The caller's `device_map` has put it elsewhere.
            weight = torch.nn.Parameter(weight.to(layer.weight.device), requires_grad=False)
        # Embeddings keep their floats where a head that was tied to them is quantized.
        tied = holders.get(layer.weight, []) if packed.weight_error is None else []
        for module, key in [(layer, "weight"), *tied]:
            setattr(module, key, weight)
        if type(layer) is torch.nn.Linear:
            layer.__class__ = PackedLinear


def _plain_layers(outline: Any, experts: list[str]) -> Iterator[str]:
    of_experts = tuple(f"{name}." for name in experts)
    for name, module in outline.named_modules():
        is_plain = isinstance(module, torch.nn.Linear) and type(module).forward is torch.nn.Linear.forward
        if is_plain and module.weight.numel() and not is_router(name) and not name.startswith(of_experts):
            yield name


def _join(parent: str, packed: dict[str, _native.Linear]) -> None:
    for siblings in _SIBLINGS:
        names = [f"{parent}.{it}" for it in siblings]
        if all(name in packed and not packed[name].is_joined for name in names):
            joined = _native.Linear.join([packed[name] for name in names])
            packed.update(zip(names, joined or [], strict=False))
