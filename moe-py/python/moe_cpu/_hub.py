"""Fetches a model's files through huggingface_hub, and checks them against their hashes, which it does not."""

import hashlib
import re
from pathlib import Path
from typing import Any

CONFIG, INDEX, SINGLE = "config.json", "model.safetensors.index.json", "model.safetensors"


class Snapshot:
    """One commit of a model on the hub. Files are asked for one by one, which works on mirrors too."""

    def __init__(self, model: str, revision: str | None = None, subfolder: str = "", **options: Any) -> None:
        """`options` are those of `hf_hub_download`."""
        try:
            import huggingface_hub
            import huggingface_hub.errors
        except ImportError as error:
            message = f"{model} is not a folder, and a hub id needs the package huggingface_hub"
            raise FileNotFoundError(message) from error
        self._hub, self._model, self._options = huggingface_hub, model, options
        self._revision, self._subfolder = revision, subfolder
        self.folder = self.fetch(CONFIG).parent
        # From now on the revision is the commit, so that all files come from one.
        self._revision = self.folder.parts[-1 - len(Path(subfolder).parts)]

    def fetch(self, file: str) -> Path:
        """Return the path of a file, which is fetched unless the cache has it."""
        name, cache = (Path(self._subfolder) / file).as_posix(), self._options.get("cache_dir")
        known = self._hub.try_to_load_from_cache(self._model, name, cache, self._revision)
        path = Path(self._hub.hf_hub_download(self._model, name, revision=self._revision, **self._options))
        if str(path) != known or self._options.get("force_download"):
            _verify(path)
        return path

    def fetch_if_present(self, file: str) -> bool:
        try:
            self.fetch(file)
        except self._hub.errors.EntryNotFoundError:
            return False
        return True

    def fetch_listing(self) -> None:
        """Fetch the file that lists the tensors."""
        if (self.folder / SINGLE).exists() or not self.fetch_if_present(INDEX):
            self.fetch(SINGLE)


def _verify(path: Path) -> None:
    """Remove a file that does not match the hash which its blob is named after, and raise."""
    blob = path.parent / path.readlink() if path.is_symlink() else path
    if not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", blob.name):
        return
    # Large files go by their SHA-256, and small ones by git's hash.
    digest = hashlib.sha256() if len(blob.name) == 64 else hashlib.sha1(b"blob %d\0" % blob.stat().st_size)
    with blob.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    if digest.hexdigest() != blob.name:
        for spoiled in (blob.resolve(), blob, path):
            spoiled.unlink(missing_ok=True)
        raise OSError(f"{path}: expected the hash {blob.name}, found {digest.hexdigest()}; the download was removed")
