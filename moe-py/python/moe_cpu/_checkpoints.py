"""From a model's name to its opened checkpoint."""

import os
import re
import time
from pathlib import Path
from typing import Any

from . import _native
from ._hub import Snapshot
from ._options import PathLike

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# A file can change twice within one tick of its clock, so one that is younger than this proves nothing.
_SETTLED_NS = 50_000_000

_Stamps = list[tuple[int, int, int] | None]
# The path that was opened last, its checkpoint, and the state of its files. It holds no file open.
_last: tuple[str, _native.Model, _Stamps] | None = None


class Source:
    """A model in a folder, or on the hub. At first only its config is fetched."""

    def __init__(self, model: PathLike, subfolder: str = "", **hub_options: Any) -> None:
        """`hub_options` are those of `hf_hub_download`, and mean nothing for a folder."""
        # Under an owner that is a folder here, it is a mistyped path.
        is_id = isinstance(model, str) and _ID.fullmatch(model) and not os.path.isdir(os.path.dirname(model))
        self._snapshot = Snapshot(str(model), subfolder=subfolder, **hub_options) if is_id else None
        self._path = self._snapshot.folder if self._snapshot else Path(model, subfolder)
        self.folder = self._path.parent if self._path.is_file() else self._path

    def has(self, file: str) -> bool:
        """Whether the model has this file, which is then in `folder`."""
        return self._snapshot.fetch_if_present(file) if self._snapshot else (self.folder / file).exists()

    def open(self, layer: int | None) -> _native.Model:
        """Return the checkpoint, with the files that hold `layer`, or those of all layers."""
        if self._snapshot is None:
            return open_checkpoint(self._path)
        self._snapshot.fetch_listing()
        checkpoint, tried = open_checkpoint(self._path), 0
        # One of ModelOpt's files beside the config may call for another.
        while tried < len(wanted := checkpoint.side_files()):
            if self._snapshot.fetch_if_present(wanted[tried]):
                checkpoint = open_checkpoint(self._path)
            tried += 1
        for file in sorted(set(checkpoint.tensors().values()) if layer is None else checkpoint.files(layer)):
            self._snapshot.fetch(str(file))
        return checkpoint


def open_checkpoint(path: PathLike) -> _native.Model:
    """Layers load one by one, so the last checkpoint is kept for as long as its files stay the same."""
    global _last
    name, last = os.path.abspath(path), _last
    if last is not None and last[0] == name and last[2] == _stamps(last[1]):
        return last[1]
    started = time.time_ns()
    checkpoint = _native.Model(name)
    stamps = _stamps(checkpoint)
    is_settled = all(stamp is None or abs(started - stamp[2]) > _SETTLED_NS for stamp in stamps)
    _last = (name, checkpoint, stamps) if is_settled else None
    return checkpoint


def _stamps(checkpoint: _native.Model) -> _Stamps:
    """The identity, size and time of last change of each file, and of the folder, which shows new files."""

    def stamp(path: Path) -> tuple[int, int, int] | None:
        try:
            status = path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_ctime_ns

    return [stamp(path) for path in (checkpoint.folder, *checkpoint.paths())]
