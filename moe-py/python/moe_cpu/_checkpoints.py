"""From a model's name to its opened checkpoint."""

import contextlib
import functools
import os
import re
import time
from pathlib import Path
from typing import Any

from . import _native
from ._hub import Snapshot
from ._options import PathLike

_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")
# A file can change twice within one tick of its clock, so one that is younger than this proves nothing.
_SETTLED_NS = 50_000_000

_Stamps = list[tuple[int, int, int] | None]
# The path that was opened last, its checkpoint, and the state of its files. It holds no file open.
_last: tuple[str, _native.Model, _Stamps] | None = None


class Source:
    """A model on this machine, or on the hub. Nothing is fetched until it is needed."""

    def __init__(self, model: PathLike, subfolder: str = "", **hub_options: Any) -> None:
        """`hub_options` are those of `hf_hub_download`, and mean nothing for a folder."""
        self._path = Path(model, subfolder)
        self._snapshot, self._quantization = None, None
        # Under an owner that is a folder here, it is a mistyped path.
        if isinstance(model, str) and (match := _ID.fullmatch(model)) and not os.path.isdir(os.path.dirname(model)):
            self._snapshot, self._quantization = Snapshot(match[1], subfolder=subfolder, **hub_options), match[2]

    @property
    def names_gguf(self) -> bool:
        return self._quantization is not None or self._path.suffix.lower() == ".gguf"

    @functools.cached_property
    def folder(self) -> Path:
        """The folder of its config, which this fetches."""
        if self._snapshot:
            return self._snapshot.start()
        return self._path.parent if self._path.is_file() else self._path

    @property
    def is_local(self) -> bool:
        return self._snapshot is None

    def find(self, file: str) -> Path | None:
        """The path of a file, if the model has it. That needs no config."""
        if self._snapshot is None:
            return path if (path := self.folder / file).is_file() else None
        return self._snapshot.fetch_if_present(file)

    def has(self, file: str) -> bool:
        """Whether the model has this file, which is then in `folder`."""
        return self.find(file) is not None if self._snapshot else (self.folder / file).exists()

    def open(self, layer: int | None) -> _native.Model:
        """Return the checkpoint, with the files that hold `layer`, or those of all layers."""
        if self._snapshot is None:
            return open_checkpoint(self._path)
        if self._quantization is not None:
            if first := self._snapshot.fetch_gguf(self._quantization):
                return open_checkpoint(first)
            raise FileNotFoundError(f"{self._path}: the model has no GGUF files")
        try:
            self._path = self.folder
            self._snapshot.fetch_listing()
        except self._snapshot.NotFound:
            # GGUF serves only single layers. A hub that cannot list files may well have none.
            with contextlib.suppress(FileNotFoundError):
                if layer is not None and (first := self._snapshot.fetch_gguf(None)):
                    return open_checkpoint(first)
            raise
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
