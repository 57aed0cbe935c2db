"""Fetches a model's files through huggingface_hub, and checks them against their hashes, which it does not."""

import contextlib
import hashlib
import re
from pathlib import Path
from typing import Any

from . import _native

CONFIG, INDEX, SINGLE = "config.json", "model.safetensors.index.json", "model.safetensors"


class Snapshot:
    """One commit of a model on the hub. Safetensors are asked for one by one, which works on mirrors too."""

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
        self.NotFound: type[Exception] = huggingface_hub.errors.EntryNotFoundError

    def start(self, file: str = CONFIG) -> Path:
        """Fetch a first file, and return the snapshot's folder."""
        self.folder = self.fetch(file).parents[len(Path(file).parts) - 1]
        # From now on the revision is the commit, so that all files come from one.
        self._revision = self.folder.parts[-1 - len(Path(self._subfolder).parts)]
        return self.folder

    def fetch_gguf(self, quantization: str | None) -> Path | None:
        """Fetch all files of the one GGUF model, or of the one in this quantization, and return the first."""
        try:
            files = _native.choose_gguf(self._files(), quantization)
        except ValueError as error:
            raise ValueError(f"{self._model}: {error}") from None
        if files is None:
            return None
        self.start(files[0])
        return [self.fetch(file) for file in files][0]

    def _files(self) -> list[str]:
        """The hub's names of all files, or if it cannot tell, those in the cache."""
        why: object = "local_files_only is set"
        if not self._options.get("local_files_only"):
            try:
                api = self._hub.HfApi(token=self._options.get("token"))
                return [file.rfilename for file in api.model_info(self._model, revision=self._revision).siblings or []]
            except Exception as error:  # Its HTTP library, and so the type of error, changes between versions.
                why = error
        with contextlib.suppress(self._hub.errors.CacheNotFound):
            cache = self._hub.scan_cache_dir(self._options.get("cache_dir"))
            for cached in (
                it for repository in cache.repos if repository.repo_id == self._model for it in repository.revisions
            ):
                if (self._revision or "main") in (cached.commit_hash, *cached.refs):
                    return [file.file_path.relative_to(cached.snapshot_path).as_posix() for file in cached.files]
        raise FileNotFoundError(f"{self._model}: it is not in the cache, and its files cannot be listed: {why}")

    def fetch(self, file: str) -> Path:
        """Return the path of a file, which is fetched unless the cache has it."""
        name, cache = (Path(self._subfolder) / file).as_posix(), self._options.get("cache_dir")
        known = self._hub.try_to_load_from_cache(self._model, name, cache, self._revision)
        path = Path(self._hub.hf_hub_download(self._model, name, revision=self._revision, **self._options))
        if str(path) != known or self._options.get("force_download"):
            _verify(path)
        return path

    def fetch_if_present(self, file: str) -> Path | None:
        try:
            return self.fetch(file)
        except self.NotFound:
            return None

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
