"""The files that the engine has made in its cache, and which model each was made from."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from citric_rs import _core
from citric_rs.errors import ModelError
from citric_rs.support import environment

# All the files of one model begin alike, with its architecture and a hash of its path.
_NAME = re.compile(r"(?P<prefix>[\w-]+?-[0-9a-f]{16})-[\w-]+\.(safetensors|partial|stamp|lock)")
_MOST_HEADER_BYTES = 1 << 26


class PackedFiles:
    def __init__(self) -> None:
        self.by_prefix: dict[str, list[Path]] = defaultdict(list)
        """Those that have not been taken."""
        for file in sorted(environment.cache_dir().glob("*")):
            if (name := _NAME.fullmatch(file.name)) and file.is_file():
                self.by_prefix[name["prefix"]].append(file)
        self._sources = {prefix: _sources(files) for prefix, files in self.by_prefix.items()}

    def take(self, model: Path) -> list[Path] | None:
        """The files that were made from `model`; None if it is no model that can run."""
        try:
            fingerprint = _core.Checkpoint(model).fingerprint()
        except ModelError:
            return None
        for prefix, sources in self._sources.items():
            if any(source.startswith(fingerprint) for source in sources):
                return self.by_prefix.pop(prefix, [])
        return []


def _sources(files: Iterable[Path]) -> list[str]:
    """What each file's header says that it was made from."""
    sources = []
    for file in (it for it in files if it.suffix == ".safetensors"):
        with suppress(OSError, ValueError, LookupError, TypeError), file.open("rb") as opened:
            length = min(int.from_bytes(opened.read(8), "little"), _MOST_HEADER_BYTES)
            sources.append(str(json.loads(opened.read(length))["__metadata__"]["source"]))
    return sources
