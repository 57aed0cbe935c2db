"""The tensors and the config with which a model that has packed weights is saved."""

import contextlib
import copy
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from .._dense import Dense
from .._weight import PackedWeight
from ._compressed import Scheme
from ._forward import runner_of
from ._modules import PackedExperts
from ._stacks import PackedLayer, layer_of, stack_of

State = dict[str, Any]
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# transformers and vLLM take the scheme with such a pattern for that of the experts.
_EXPERTS = r"re:.*experts\.\d+\.[^.]+$"


@contextlib.contextmanager
def saved_form(model: Any, state: State, in_original_names: bool) -> Iterator[State]:
    """Gives ordinary tensors under the names of the files. Meanwhile the model's config describes those.

    Weights that were quantized at load keep their codes, and all others become floats.
    """
    state = _without_twins(model, state)
    experts = _quantized_experts(model, state)
    dense = {key: it.packed for key, it in state.items() if _is_quantized_dense(it)}
    of_experts = Scheme.of([it.native.scales(0) for it in experts.values()], [it.shapes for it in experts.values()])
    of_dense = Scheme.of([[it._native.scales()] for it in dense.values()], [[it.shape] for it in dense.values()])

    # Beside a quantizer's config, transformers takes any modules of single experts for quantized ones.
    in_original_names = in_original_names and (of_experts is not None or of_dense is None)

    def renamed(tensors: State) -> Any:
        return revert_weight_conversion(model, tensors) if in_original_names else tensors

    tensors: State = {}
    groups: dict[str, Any] = {}
    if of_experts:
        groups["experts"] = of_experts.group([_EXPERTS])
        for module, layer in experts.items():
            own = {
                key: state.pop(key) for key in list(state) if key.rpartition(".")[0] == module and stack_of(state[key])
            }
            stems = _stems(module, layer, renamed, own)
            tensors |= _tensors_of(layer, stems, of_experts, any(key.endswith("_bias") for key in own), model.dtype)
    if of_dense:
        groups["dense"] = of_dense.group([key.removesuffix(".weight") for key in dense])
        for key, packed in dense.items():
            (name,) = renamed({key: torch.empty_like(state.pop(key), device="meta")})
            of_layer = of_dense.tensors(packed.copy(torch.float32).floats(), packed._native.scales(), model.dtype)
            tensors |= {name.removesuffix("weight") + suffix: it for suffix, it in of_layer.items()}
    floats = {key: it.unpacked() if type(it) is PackedWeight else it for key, it in state.items()}
    tensors |= renamed(remove_tied_weights_from_state_dict(floats, model))

    config = model.config
    if groups:
        model.config = _with_schemes(config, groups, is_head_apart=bool(of_dense))
    try:
        yield tensors
    finally:
        model.config = config


def _without_twins(model: Any, state: State) -> State:
    """Of packed weights that are tied, only the one that the others are tied to is saved."""

    def is_twin(key: str) -> bool:
        source = state.get(model.all_tied_weights_keys.get(key))
        return type(source) is PackedWeight and source.packed is getattr(state[key], "packed", None)

    return {key: it for key, it in state.items() if not is_twin(key)}


def _is_quantized_dense(tensor: Any) -> bool:
    if type(tensor) is not PackedWeight or not tensor.is_as_packed or not isinstance(tensor.packed, Dense):
        return False
    return tensor.packed.weight_error is not None and not tensor.packed.is_changed


def _quantized_experts(model: Any, state: State) -> dict[str, PackedLayer]:
    """The layer of each module, if all experts were quantized at load and are still as they were then.

    Readers of the layout take either all of a model's experts as quantized, or none.
    """
    layers = {}
    for name, module in model.named_modules():
        keys = runner_of(module).names if isinstance(module, PackedExperts) else ()
        # A twin has no tensors of its own.
        if any(f"{name}.{key}" in state for key in keys):
            layer = layer_of([state.get(f"{name}.{key}") for key in keys], keys)
            if layer is None or layer.weight_error is None:
                return {}
            layers[name] = layer
    return layers


def _stems(module: str, layer: PackedLayer, renamed: Any, own: State) -> list[list[str]]:
    """For each expert, what the names of its projections start with, in the order of gate, up and down.

    They are those of the model's release if that has modules for each expert. Otherwise they are the ones that
    quantizers give to experts which a release has in one tensor.
    """
    names = _PROJECTIONS[not layer.is_gated :]
    usual = [[f"{module}.{expert}.{name}" for name in names] for expert in range(layer.experts)]
    by_expert = defaultdict(list)
    for key in sorted(own, key=lambda key: "down_proj" in key):
        try:
            released_names = renamed({key: torch.empty(own[key].shape, device="meta")})
        except ValueError:  # The release numbers the experts of several modules as one list.
            return usual
        for name in released_names:
            if not (found := re.fullmatch(r"(.*experts\.(\d+)\.\w+)\.weight", name)):
                return usual
            by_expert[int(found[2])].append(found[1])
    released = [by_expert[expert] for expert in range(layer.experts)]
    return released if all(len(it) == len(names) for it in released) else usual


def _tensors_of(
    layer: PackedLayer, stems: list[list[str]], scheme: Scheme, has_bias: bool, dtype: torch.dtype
) -> State:
    tensors: State = {}
    for expert, (*readers, down) in enumerate(stems):
        for is_down, names, scales in zip(
            (False, True), (readers, [down]), layer.native.scales(expert) or [], strict=True
        ):
            own = scheme.tensors(layer.matrix(expert, is_down, torch.float32), scales, dtype)
            if has_bias:
                own["bias"] = layer.bias(expert, is_down, dtype)
            shape = own.pop("weight_shape") // torch.tensor([len(names), 1])
            for index, name in enumerate(names):
                tensors |= {f"{name}.{suffix}": it.chunk(len(names))[index].clone() for suffix, it in own.items()}
                tensors[f"{name}.weight_shape"] = shape.clone()
    return tensors


def _with_schemes(config: Any, groups: dict[str, Any], is_head_apart: bool) -> Any:
    config = copy.deepcopy(config)
    config.quantization_config = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [],
    }
    # A head that is quantized no longer has the weights of the embeddings.
    if is_head_apart and any(name.endswith("lm_head") for name in groups["dense"]["targets"]):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return config
