"""From a model's name to its files on this disk."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from citric_rs import _core
from citric_rs.errors import ModelError
from citric_rs.sources import gguf_names
from citric_rs.support import environment

logger = logging.getLogger(__name__)

# Citric's names: the hub repository, and the folder under ./models where Citric keeps it.
ALIASES = {
    "gemma3t": ("kunalsin9h/gemma-3-1b-it-ternary", "gemma-3-1b-it-ternary"),
    "gemma": ("google/gemma-3-1b-it", "gemma-3-1b-it"),
    "gemma4": ("google/gemma-4-E4B-it", "gemma-4-E4B-it"),
    "bitnet": ("1bitLLM/bitnet_b1_58-large", "bitnet-large"),
}

_NAME = re.compile(r"(?:hf\.co/)?(?P<repo>\w[\w.-]*/[\w.-]+)(?::(?P<file>.+))?", re.ASCII)
_GGUF_TYPE = re.compile(r"[\w-]+", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_INDEX = "model.safetensors.index.json"
MANIFEST = "citric.json"
GGUF_HEADER = "gguf-header.bin"
"""In a folder that was converted from a GGUF file, this stands for the config and the tokenizer."""
CITRIC_WEIGHTS = ("model-trit5.safetensors", "model-ternary.safetensors")
_WEIGHTS = (MANIFEST, *CITRIC_WEIGHTS, "model.safetensors", _INDEX)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_OLDER_VOCABULARIES = ("tokenizer.model", "vocab.json", "merges.txt")
SIDE_FILES = (
    "config.json",
    "generation_config.json",
    "hadamard_packing.json",
    "tokenizer.json",
    *_OLDER_VOCABULARIES,
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "modules.json",
    "1_Pooling/config.json",
)
_LISTING_TIMEOUT_SECONDS = 30
_GGUF_START_BYTES = 1024


def resolve(model: str | os.PathLike[str], revision: str | None = None) -> Path:
    """The folder or file of a model, downloaded if need be. An existing path wins over a name."""
    found = _find(model, revision)
    return found if isinstance(found, Path) else found.download()


def may_download(model: str | os.PathLike[str], revision: str | None = None) -> bool:
    """Whether `resolve` would turn to the hub."""
    return not isinstance(_find(model, revision), Path)


def _find(model: str | os.PathLike[str], revision: str | None) -> "Path | Remote":
    found = locate(model, revision)
    return found if isinstance(found, Path) else found.recall() or found


def locate(model: str | os.PathLike[str], revision: str | None = None) -> "Path | Remote":
    """What a name stands for: a path of the user's own, or a model on the hub."""
    if not isinstance(model, str | os.PathLike) or model == "":
        raise ModelError(f"the model must be a hub name or a path, not {model!r}")
    name = os.fspath(model)
    # Unlike their pathlib twins, these two accept any string.
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        if revision is not None:
            raise ModelError(f"revision={revision!r} needs a hub name, but {path} is a local path")
        return path

    if name in ALIASES:
        name, folder = ALIASES[name]
        if revision is None and Path("models", folder).is_dir():
            return Path("models", folder)
    match = _NAME.fullmatch(name) if isinstance(model, str) else None
    if match is None or match["repo"].endswith((".gguf", ".safetensors")):
        raise ModelError(
            f"there is no file or folder {name!r}. A model is a path, a hub name (owner/repo, "
            f"owner/repo:Q4_K_M or owner/repo:file.gguf) or one of {', '.join(ALIASES)}"
        )
    repo, file = match.group("repo", "file")
    if file is None or file.endswith(".gguf"):
        return Remote(repo, file, revision)
    if not _GGUF_TYPE.fullmatch(file):
        raise ModelError(
            f"only a .gguf file, or a type like Q4_K_M, can follow the colon in {name}"
        )
    return Remote(repo, None, revision, file.upper())


def resolve_checkpoint(checkpoint: str | os.PathLike[str]) -> Path:
    """A local file, or one that is named as `owner/repo:file`."""
    if isinstance(checkpoint, str | os.PathLike):
        name = os.path.expanduser(checkpoint)  # noqa: PTH111
        if os.path.isfile(name):  # noqa: PTH113
            return Path(name)
        if (match := _NAME.fullmatch(name)) and match["file"]:
            remote = Remote(match["repo"], match["file"], None)
            return remote.recall() or remote.download()
    raise ModelError(f"there is no checkpoint {checkpoint!r}; give a path or owner/repo:file.pt")


@dataclass(frozen=True)
class Remote:
    """A model on the hub. Its files live in the hub client's own cache."""

    repo: str
    file: str | None
    revision: str | None
    gguf_type: str | None = None
    """In capitals. It stands in place of a `file`."""

    def recall(self) -> Path | None:
        """The result of an earlier download, found without the network or the hub client.

        Only a receipt shows that a cached folder is whole: other programs fetch other files.
        """
        if self.revision is not None and not _COMMIT.fullmatch(self.revision):
            return None
        try:
            files = [Path(file) for file in json.loads(self._receipt().read_bytes())]
            return self._entry(files) if all(file.is_file() for file in files) else None
        except (OSError, ValueError, TypeError, IndexError):
            return None

    def download(self) -> Path:
        from huggingface_hub import HfApi, errors, hf_hub_download

        revision = self.revision

        @cache
        def fetch(name: str) -> Path:
            nonlocal revision
            file = Path(hf_hub_download(self.repo, name, revision=revision))
            # A branch may move during a download, so the first file's commit serves for the rest.
            revision = file.parents[name.count("/")].name
            return file

        try:
            info = HfApi().model_info(
                self.repo, revision=self.revision, timeout=_LISTING_TIMEOUT_SECONDS
            )
            names = {file.rfilename for file in info.siblings or ()}
            file = self._file_among(names) or self._default_gguf(names)
            self._refuse_unsupported(file, names, fetch)
            files = self._gather(file, names, fetch)
        except ModelError:
            raise
        except errors.RevisionNotFoundError as error:
            raise ModelError(f"{self.repo} has no revision {self.revision!r}") from error
        except Exception as error:  # The client's transport errors share no narrower base.
            if (cached := self._cached()) is None:
                raise ModelError(self._explain(error)) from error
            logger.info("using the cached copy of %s: %s", self.repo, error)
            return cached

        with suppress(OSError):  # Without a receipt, the next start merely asks the hub again.
            self._receipt().parent.mkdir(parents=True, exist_ok=True)
            self._receipt().write_text(json.dumps([str(file.absolute()) for file in files]))
        return self._entry(files)

    def _file_among(self, names: Collection[str]) -> str | None:
        """The file that is asked for, by its name or its type."""
        if self.gguf_type is None:
            return self.file
        found = gguf_names.of_type(names, self.gguf_type)
        if len(found) != 1:
            amount = "more than one" if found else "no"
            offer = self._offer_ggufs(found or names) or f". Try {self.repo} without a type"
            raise ModelError(f"{self.repo} has {amount} GGUF file of type {self.gguf_type}{offer}")
        return found[0]

    def _default_gguf(self, names: Collection[str]) -> str | None:
        """What stands for a repository that has no other weights."""
        if any(name in names for name in (*_WEIGHTS, ADAPTER_CONFIG)):
            return None
        found = gguf_names.of_type(names, gguf_names.DEFAULT_TYPE) or gguf_names.models(names)
        return found[0] if len(found) == 1 else None

    def _refuse_unsupported(
        self, file: str | None, names: Collection[str], fetch: Callable[[str], Path]
    ) -> None:
        """Judges the model by its config or its first bytes, before gigabytes are downloaded."""
        if file is not None:
            first = gguf_names.parts(file)[0]
            start = self._peek(first) if first.endswith(".gguf") and first in names else b""
        elif any(name in names for name in _WEIGHTS):
            # Citric's file is ternary whatever the config says of quantisation.
            is_judged = "config.json" in names and not any(it in names for it in CITRIC_WEIGHTS)
            start = fetch("config.json").read_bytes() if is_judged else b""
        else:
            return
        try:
            _core.Checkpoint.check_support(start)
        except ModelError as error:
            raise ModelError(f"{self.repo}: {error}") from None

    def _peek(self, name: str) -> bytes:
        """A file's first bytes. If they cannot be had, the download will say why."""
        from huggingface_hub import get_session, hf_hub_url, utils

        url = hf_hub_url(self.repo, name, revision=self.revision)
        headers = utils.build_hf_headers()  # type: ignore[attr-defined]
        headers["Range"] = f"bytes=0-{_GGUF_START_BYTES - 1}"
        with (
            suppress(Exception),
            get_session().stream(
                "GET", url, headers=headers, timeout=_LISTING_TIMEOUT_SECONDS
            ) as response,
        ):
            return next(response.raise_for_status().iter_bytes(_GGUF_START_BYTES))
        return b""

    def _cached(self) -> Path | None:
        """Whatever copy the hub client's cache holds, if its weights are all there."""
        from huggingface_hub import snapshot_download

        try:
            # Asking for no file keeps the client from insisting on those that we do not need.
            folder = snapshot_download(
                self.repo, revision=self.revision, local_files_only=True, allow_patterns=[]
            )
        except (OSError, ValueError):
            return None
        snapshot = Path(folder)
        names = {it.relative_to(snapshot).as_posix() for it in snapshot.rglob("*") if it.is_file()}
        try:
            # No GGUF file is the default here: the repository may have more than the cache.
            return self._entry(self._gather(self._file_among(names), names, snapshot.joinpath))
        except ModelError:
            return None

    def _gather(
        self, file: str | None, names: Collection[str], fetch: Callable[[str], Path]
    ) -> list[Path]:
        """Fetches those of a repository's files that the model needs, the weights last."""
        if file is not None:
            wanted = gguf_names.parts(file)
        elif weights := next((it for it in (*_WEIGHTS, ADAPTER_CONFIG) if it in names), None):
            needless = _OLDER_VOCABULARIES if "tokenizer.json" in names else ()
            sides = (name for name in SIDE_FILES if name not in needless)
            wanted = [*(name for name in sides if name in names), weights]
            if weights in (_INDEX, MANIFEST):
                wanted += _shards(fetch(weights))
            elif weights == ADAPTER_CONFIG:
                wanted.append(ADAPTER_WEIGHTS)
        else:
            raise ModelError(f"{self.repo} has no model.safetensors{self._offer_ggufs(names)}")
        for name in wanted:
            if name not in names:
                raise ModelError(f"{self.repo} has no file {name}{self._offer_ggufs(names)}")
        return [fetch(name) for name in wanted]

    def _entry(self, files: list[Path]) -> Path:
        return files[0] if self.file or files[0].suffix == ".gguf" else files[-1].parent

    def _offer_ggufs(self, names: Collection[str]) -> str:
        ggufs = sorted(name for name in names if name.endswith(".gguf"))
        return f". Name one of these as {self.repo}:FILE: {', '.join(ggufs)}" if ggufs else ""

    def _receipt(self) -> Path:
        places = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME", "HOME")
        revision = self.revision or "main"
        file = self.file or self.gguf_type
        key = repr((self.repo, file, revision, [os.environ.get(name) for name in places]))
        return receipts_folder() / hashlib.sha256(key.encode()).hexdigest()[:32]

    def _explain(self, error: Exception) -> str:
        from huggingface_hub import constants, errors

        if isinstance(error, errors.GatedRepoError):
            return (
                f"{self.repo} is gated: accept its terms at {constants.ENDPOINT}/{self.repo}, "
                "then set HF_TOKEN or run `hf auth login`"
            )
        if isinstance(error, errors.RepositoryNotFoundError):
            return (
                f"{self.repo} was not found on the hub, nor as a local path. Check the name; "
                "if the repository is private, set HF_TOKEN"
            )
        if constants.HF_HUB_OFFLINE:
            return (
                f"{self.repo} is not in the cache, and offline mode forbids a download. "
                "Unset HF_HUB_OFFLINE, or give a local path"
            )
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        if isinstance(error, errors.HfHubHTTPError):
            return (
                f"the hub answered HTTP {error.response.status_code} for {self.repo}. "
                "Check the name and HF_TOKEN, or try again later"
            )
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            return f"cannot store {self.repo} in {constants.HF_HUB_CACHE}: {reason}. Set HF_HOME"
        return (
            f"{self.repo} is not in the cache, and the download from {constants.ENDPOINT} failed "
            f"({reason}). Check the network connection, or give a local path"
        )


def receipts_folder() -> Path:
    """It holds a JSON list of files for each download."""
    return environment.cache_dir() / "downloads"


def is_folder_file(name: str) -> bool:
    """Whether a repository's file may be one of a model folder's, or an adapter's."""
    is_shard = name.endswith(".safetensors") and "/" not in name
    return is_shard or name in (*SIDE_FILES, *_WEIGHTS, GGUF_HEADER, ADAPTER_CONFIG)


def _shards(index: Path) -> list[str]:
    try:
        listing = json.loads(index.read_bytes())
        return sorted(
            set(listing["crc32"] if index.name == MANIFEST else listing["weight_map"].values())
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ModelError(f"{index} has no valid list of files; download it again") from error
