"""The models that take room on this disk: their downloads, and what was made from them."""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import CachedRepoInfo, CachedRevisionInfo, scan_cache_dir
from huggingface_hub.errors import CacheNotFound

from citric_rs.bench import shapes
from citric_rs.errors import ModelError
from citric_rs.sources import gguf_names, hub
from citric_rs.sources.packed_files import PackedFiles
from citric_rs.support import environment


@dataclass(frozen=True)
class Stored:
    name: str
    """As `find` takes it."""
    made: Sequence[Path]
    """In CITRIC_CACHE."""
    downloads: Sequence[Path] = ()
    """In a snapshot of the hub client's cache. As a rule they are links to its blobs."""
    revision: str | None = None

    @property
    def download_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.downloads)

    @property
    def made_bytes(self) -> int:
        files = (file for path in self.made for file in (path, *path.glob("*")))
        return sum(file.stat().st_size for file in files if file.is_file())


def models() -> list[Stored]:
    """Downloads first. What was made from other files goes by its name in the cache."""
    packed, received = PackedFiles(), {file for files in _receipts().values() for file in files}
    found = [
        model
        for repo in _repos()
        for revision in sorted(repo.revisions, key=lambda it: it.last_modified, reverse=True)
        for model in _downloaded(repo, revision, received, packed)
    ]
    for shape in sorted(environment.cache_dir().glob("shapes/*")):
        if shape.name in shapes.NAMES:
            found.append(Stored(f"shapes/{shape.name}", [shape, *(packed.take(shape) or ())]))
    others = (Stored(prefix, files) for prefix, files in packed.by_prefix.items())
    return [*found, *(model for model in others if model.made_bytes)]


def find(name: str) -> list[Stored]:
    """All that is stored under `name`. Of a path, that is only what was made from it."""
    stored = models()
    # `load` takes none of these names: a file that is no GGUF file, and what has no download.
    if listed := [it for it in stored if it.name == name and (":" in name or not it.downloads)]:
        return listed
    place = hub.locate(name)
    if isinstance(place, Path):
        if made := PackedFiles().take(place):
            return [Stored(name, made)]
        raise ModelError(f"nothing is cached for {place}, and your own files are never removed")
    of_repo = [it for it in stored if it.name.partition(":")[0].lower() == place.repo.lower()]
    files = [it.name.partition(":")[2] for it in of_repo]
    if place.gguf_type:
        wanted = gguf_names.of_type(files, place.gguf_type)
    else:
        wanted = gguf_names.parts(place.file) if place.file else files
    if found := [it for it, file in zip(of_repo, files, strict=True) if file in wanted]:
        return found
    raise ModelError(f"{name} is not on this disk; `citric list` shows what is")


def remove(models: Sequence[Stored]) -> None:
    downloads = {file for model in models for file in model.downloads}
    try:
        for path in (path for model in models for path in model.made):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        for receipt, files in _receipts().items():
            if downloads.intersection(files):
                receipt.unlink(missing_ok=True)
        if downloads:
            _remove_downloads(downloads)
    except OSError as error:
        raise ModelError(f"cannot remove {error.filename}: {error.strerror}") from error


def _downloaded(
    repo: CachedRepoInfo, revision: CachedRevisionInfo, received: set[Path], packed: PackedFiles
) -> Iterator[Stored]:
    """The models in one snapshot that were fetched for this engine, or that it can run."""
    by_model: dict[str, list[Path]] = defaultdict(list)
    for file in sorted(revision.files, key=lambda it: it.file_path):
        path, name = file.file_path, file.file_path.relative_to(revision.snapshot_path).as_posix()
        # Converters write their results into a snapshot, and those are the user's own.
        if file.blob_path.parent != repo.repo_path / "blobs" and path not in received:
            continue
        if hub.is_folder_file(name):
            by_model[""].append(path)
        elif name.endswith(".gguf") or path in received:
            by_model[gguf_names.parts(name)[0]].append(path)
    for entry, files in by_model.items():
        # Without weights of its own, a folder would be opened as a GGUF file that lies in it.
        has_weights = entry or any(file.suffix == ".safetensors" for file in files)
        made = packed.take(revision.snapshot_path / entry) if has_weights else None
        if made is not None or received.intersection(files):
            name = f"{repo.repo_id}:{entry}" if entry else repo.repo_id
            yield Stored(name, made or (), files, revision.commit_hash)


def _remove_downloads(files: set[Path]) -> None:
    """Other files of their repositories stay, and so does each blob that one of those links to."""
    cache = scan_cache_dir()
    blobs, emptied = set(), set()
    for repo in cache.repos:
        held = [file for revision in repo.revisions for file in revision.files]
        freed = {file.blob_path for file in held if file.file_path in files}
        kept = {file.blob_path for file in held if file.file_path not in files}
        if freed and not kept:
            emptied.add(repo.repo_path)
        else:
            blobs |= {blob for blob in freed - kept if blob.parent == repo.repo_path / "blobs"}
    for file in files:
        file.unlink(missing_ok=True)
    # The client deletes the blobs, since it may share their contents among repositories.
    replace(cache.delete_revisions(), blobs=frozenset(blobs), repos=frozenset(emptied)).execute()
    if left := [path for path in (*blobs, *emptied) if path.exists()]:
        raise ModelError(f"cannot remove {left[0]}; check its permissions")


def _repos() -> list[CachedRepoInfo]:
    try:
        repos = scan_cache_dir().repos
    except CacheNotFound:
        return []
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the hub client's cache: {error}. Check HF_HOME") from error
    return sorted((it for it in repos if it.repo_type == "model"), key=lambda it: it.repo_id)


def _receipts() -> dict[Path, list[Path]]:
    """The files of each download, with the links in their folders' paths resolved."""
    receipts = {}
    for receipt in hub.receipts_folder().glob("*"):
        with suppress(OSError, ValueError, TypeError):
            files = map(Path, json.loads(receipt.read_bytes()))
            receipts[receipt] = [file.parent.resolve() / file.name for file in files]
    return receipts
