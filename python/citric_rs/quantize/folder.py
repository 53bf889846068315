"""The output folder. It is built beside its final name, where an interrupted job can resume."""

import json
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import lock_descriptor

from citric_rs.errors import ModelError, RequestError
from citric_rs.sources import hub
from citric_rs.sources.source import Source
from citric_rs.support import tensor_files
from citric_rs.support.dense import Array

VERSION = 2

_Value = TypeVar("_Value")


def refuse_existing(output: Path) -> None:
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise RequestError(f"{output} exists already; choose another --output, or remove it first")


@contextmanager
def building(output: Path, job: Mapping[str, Any]) -> Iterator["PartialFolder"]:
    """`job` holds all that the result depends on. Only the same job may resume it.

    The folder gets its name at the end of the `with`, which must have called its `finish`.
    """
    partial = PartialFolder(output)
    try:
        partial.notes.mkdir(parents=True, exist_ok=True)
        with (partial.notes / "lock").open("w") as lock:
            if not lock_descriptor(lock.fileno(), blocking=False):
                raise RequestError(f"another process is writing {output}; wait for it")
            earlier = partial.remember("job", lambda: job)
            if changed := [key for key in job if earlier.get(key) != job[key]]:
                raise RequestError(
                    f"{partial.path} holds an unfinished conversion with another "
                    f"{', '.join(changed)}. Repeat its command to finish it, or delete it"
                )
            yield partial
        # Windows cannot rename a folder while the lock in it is open.
        partial.path.rename(output)
        shutil.rmtree(output / partial.notes.name, ignore_errors=True)
    except OSError as error:
        raise ModelError(
            f"cannot write {partial.path}: {error.strerror or error}. Finished layers are kept; "
            "make room or mend that, and run the same command again"
        ) from error


class PartialFolder:
    def __init__(self, output: Path) -> None:
        self.path = output.with_name(f"{output.name}.partial")
        self.notes = self.path / "notes"

    def remember(self, name: str, make: Callable[[], _Value]) -> _Value:
        """A JSON value that is made only once."""
        file = self.notes / f"{name}.json"
        if not file.exists():
            _write_json(file, make())
        value: _Value = json.loads(file.read_bytes())
        return value

    def write(self, name: str, tensors: Sequence[tensor_files.Tensor]) -> None:
        tensor_files.write(self.path / f"{name}.safetensors", tensors)

    def save_states(self, layer: int, states: Sequence[Array]) -> None:
        """Notes that all layers before `layer` are written, and what goes into that one."""
        with tensor_files.replacing(self.notes / "states.npz", sync=False) as file:
            np.savez(file, np.array(layer), *states)

    def saved_states(self) -> tuple[int, list[Array]]:
        try:
            with np.load(self.notes / "states.npz") as saved:
                layer, *states = saved.values()
                return int(layer), states
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):  # None yet, or torn by a crash.
            return 0, []

    def finish(self, source: Source, facts: Mapping[str, Any]) -> None:
        """Adds the config, the tokenizer and the manifest."""
        checked = sorted(self.path.glob("*.safetensors"))
        if (header := source.weights.gguf_header()) is not None:
            sides = {hub.GGUF_HEADER: header}
            checked.append(self.path / hub.GGUF_HEADER)
        else:
            present = (name for name in hub.SIDE_FILES if (source.folder / name).is_file())
            sides = {name: (source.folder / name).read_bytes() for name in present}
        for name, contents in sides.items():
            (self.path / name).parent.mkdir(exist_ok=True)
            with tensor_files.replacing(self.path / name) as file:
                file.write(contents)
        checksums = {file.name: _crc32(file) for file in checked}
        _write_json(self.path / hub.MANIFEST, {"version": VERSION, **facts, "crc32": checksums})
        for leftover in self.path.glob(".*.partial"):
            leftover.unlink()


def _write_json(path: Path, value: Any) -> None:
    with tensor_files.replacing(path) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


def _crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            checksum = zlib.crc32(piece, checksum)
    return checksum
