"""From a model's name to its folder."""

import os
import re
from pathlib import Path

from . import _native
from ._options import PathLike

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def folder_of(model: PathLike, layer: int | None) -> Path:
    """The folder of a model. For a hub id it fetches the files that hold `layer`, or those of all layers."""
    # Under an owner that is a folder here, it is a mistyped path.
    if not isinstance(model, str) or not _ID.fullmatch(model) or os.path.isdir(os.path.dirname(model)):
        return Path(model)
    try:
        from huggingface_hub import snapshot_download
    except ImportError as error:
        raise FileNotFoundError(f"{model} is not a folder, and a hub id needs the package huggingface_hub") from error
    folder = Path(snapshot_download(model, allow_patterns=["*.json", "model.safetensors"]))
    checkpoint = _native.Model(folder)
    files = set(checkpoint.tensors().values()) if layer is None else checkpoint.files(layer)
    snapshot_download(model, revision=folder.name, allow_patterns=[str(file) for file in files])
    return folder
