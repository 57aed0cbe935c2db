"""A PEFT adapter that lies where a model is expected. `from_pretrained` applies it, and so does `load`."""

import json
from typing import Any

from transformers.utils import is_peft_available

from .._checkpoints import Source
from .._options import PathLike

_CONFIG = "adapter_config.json"


class Adapter:
    def __init__(self, model: PathLike, source: Source, hub_options: dict[str, Any], keywords: dict[str, Any]) -> None:
        """It takes its own keywords out of `keywords`."""
        self._name = keywords.pop("adapter_name", "default")
        self._options = hub_options | (keywords.pop("adapter_kwargs", None) or {})
        self._place: PathLike | None = None
        self.base: str | None = None
        """The model that the adapter is for, unless that is in the same folder."""
        if file := source.find(_CONFIG):
            if not is_peft_available():
                raise ImportError(f"{file}: this adapter needs the package peft")
            self._place = file.parent if source.is_local else model
            if not (source.is_local and source.has("config.json")):
                self.base = json.loads(file.read_bytes()).get("base_model_name_or_path")
                if not self.base:
                    raise ValueError(f"{file}: base_model_name_or_path: expected the adapter's model, found none")
            if source.is_local:
                self._options.pop("subfolder", None)

    def apply(self, model: Any) -> None:
        if self._place is not None:
            model.load_adapter(str(self._place), self._name, adapter_kwargs=self._options)
