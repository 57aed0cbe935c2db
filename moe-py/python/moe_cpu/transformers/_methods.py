"""The two methods of transformers' models that have to know of packed weights.

They are wrapped in the base class, so that a loaded model, its parts and its copies keep their own classes. For a
model without packed weights they do what they did.
"""

import functools
import inspect
from typing import Any

from transformers import PreTrainedModel

from .._weight import PackedWeight
from ._save import saved_form


def install() -> None:
    footprint, save = PreTrainedModel.get_memory_footprint, PreTrainedModel.save_pretrained

    @functools.wraps(footprint)
    def get_memory_footprint(model: Any, *arguments: Any, **keywords: Any) -> Any:
        weights = [it for it in model.parameters() if type(it) is PackedWeight]
        held = {place: size for it in weights for place, size in it.packed.held_bytes().items()}
        return footprint(model, *arguments, **keywords) - sum(it.nbytes for it in weights) + sum(held.values())

    @functools.wraps(save)
    def save_pretrained(model: Any, *arguments: Any, **keywords: Any) -> Any:
        # With an adapter of its own, a model saves only that.
        is_whole = not getattr(model, "_hf_peft_config_loaded", False)
        if not is_whole or not any(type(it) is PackedWeight for it in model.parameters()):
            return save(model, *arguments, **keywords)
        call = inspect.signature(save).bind(model, *arguments, **keywords)
        given = call.arguments
        state = model.state_dict() if given.get("state_dict") is None else given["state_dict"]
        with saved_form(model, state, given.get("save_original_format", True)) as tensors:
            given.update(state_dict=tensors, save_original_format=False)
            return save(*call.args, **call.kwargs)

    PreTrainedModel.get_memory_footprint, PreTrainedModel.save_pretrained = get_memory_footprint, save_pretrained
