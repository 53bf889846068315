"""Merges a LoRA adapter into its base model, by way of a file of the changed tensors in the cache.

They are kept in float32, so that merging rounds nothing away.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from citric_rs import _core
from citric_rs.errors import ModelError
from citric_rs.sources import hub
from citric_rs.sources.adapters import MERGE_IT, WEIGHTS, Adapter
from citric_rs.support import environment, tensor_files

Floats = NDArray[np.float32]

# Raise this when merging gives other values.
_VERSION = 1
_ROWS_AT_ONCE = 1024

_KEY = re.compile(
    r"base_model\.model\.(?P<module>.+?)(?:\.base_layer)?\.(?P<part>weight|bias|lora_\w+)(?:\.weight)?"
)
# Files and versions of `transformers` differ in what they put before the text model's names.
_PREFIX = re.compile(r"^(?:model\.|language_model\.)*")
_IMAGES_AND_SOUND = ("vis", "audio_", "multi_modal_", "embed_vision", "embed_audio")
# The reader hands a fused matrix over in parts.
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_TABLE, _HEAD = "embed_tokens.weight", "lm_head.weight"
_PAIR, _TABLE_PAIR = {"lora_A", "lora_B"}, {"lora_embedding_A", "lora_embedding_B"}
_MAGNITUDE = "lora_magnitude_vector"


class _MismatchError(Exception):
    """The adapter is for another model."""


@dataclass(frozen=True)
class _Change:
    """What becomes of one tensor, which may be fused."""

    base: dict[str, _core.Matrix]
    """The model's matrices that it consists of, from the top, by their names in the merged file."""
    parts: dict[str, _core.Matrix]
    """The adapter's: a whole `weight` to start from, a low-rank pair, and DoRA's magnitudes."""
    scale: float = 1.0

    def tensors(self) -> Iterator[tensor_files.Tensor]:
        first_row = 0
        for name, matrix in self.base.items():
            yield tensor_files.Tensor(name, "F32", matrix.shape, self._merged(matrix, first_row))
            first_row += matrix.shape[0]

    def _merged(self, matrix: _core.Matrix, first_row: int) -> Iterator[Floats]:
        small = {name: it.read() for name, it in self.parts.items() if name != "weight"}
        if small.keys() >= _TABLE_PAIR:
            small |= {"lora_A": small["lora_embedding_B"].T, "lora_B": small["lora_embedding_A"].T}
        for start in range(0, matrix.shape[0], _ROWS_AT_ONCE):
            stop = min(start + _ROWS_AT_ONCE, matrix.shape[0])
            rows, saved = slice(first_row + start, first_row + stop), self.parts.get("weight")
            values = saved.read(rows.start, rows.stop) if saved else matrix.read(start, stop)
            with np.errstate(all="ignore"):
                if small:
                    values += small["lora_B"][rows] @ small["lora_A"] * self.scale
                if _MAGNITUDE in small:
                    values *= (small[_MAGNITUDE][0, rows] / np.linalg.norm(values, axis=1))[:, None]
            if not np.isfinite(values).all():
                raise ModelError(
                    f"the adapter makes {matrix.name} NaN or infinite; use an earlier checkpoint"
                )
            yield values


def merge(model: Path, adapter: Adapter) -> _core.Checkpoint:
    base = _core.Checkpoint(model)
    if base.metadata("general.") is not None or (tensors := base.float_tensors()) is None:
        raise ModelError(
            f"an adapter needs its float base model in safetensors, which {model} is not; "
            "name the unquantised model"
        )
    try:
        changes = _changes(adapter, {it.name: it for it in tensors})
    except _MismatchError as error:
        own = adapter.config.get("base_model_name_or_path") or "the model that it was trained on"
        raise ModelError(
            f"the adapter {adapter.folder} is for another model than {model}: {error}; "
            f"load it over {own}"
        ) from None
    return _core.Checkpoint(model, _cached_merge(model, base, adapter, changes))


def _changes(adapter: Adapter, tensors: dict[str, _core.Matrix]) -> list[_Change]:
    """Checks every name and shape, and reads no values."""
    tensors = tensors | (twin := _tied_twin(tensors))
    names = {_PREFIX.sub("", name): name for name in tensors}
    changes = []
    for name, parts in _grouped(adapter.folder / WEIGHTS).items():
        base = {names[it]: tensors[names[it]] for it in _unfused(_PREFIX.sub("", name), names)}
        rank = _checked_rank(name, parts, [it.shape for it in base.values()], adapter)
        scale = adapter.scale(name.removesuffix(".weight"), rank) if rank else 1.0
        changes.append(_Change(base, parts, scale))

    changed = {name for change in changes for name in change.base}
    ends = tuple(f"{end}.weight" for end in adapter.targets_in_every_layer())
    if missed := [
        it for it in tensors if "layers." in it and it.endswith(ends) and it not in changed
    ]:
        raise _MismatchError(f"it has nothing for {missed[0]}")
    # An adapter is trained with a change to the table or to the head alone, even if they are tied.
    if changed & {names[_TABLE], names[_HEAD]}:
        changes += [_Change({name: it}, {}) for name, it in twin.items() if name not in changed]
    return changes


def _tied_twin(tensors: dict[str, _core.Matrix]) -> dict[str, _core.Matrix]:
    """If the model stores its table and head as one, that matrix under the name that it lacks."""
    prefix = next(name for name in tensors if "layers." in name).partition("layers.")[0]
    table, head = prefix + _TABLE, _HEAD
    if prefix.startswith("language_model."):
        head = f"language_model.{_HEAD}"
    if head not in tensors:
        return {head: tensors[table]}
    return {} if table in tensors else {table: tensors[head]}


def _grouped(file: Path) -> dict[str, dict[str, _core.Matrix]]:
    """The adapter's tensors, by the name of the model's tensor that they change."""
    groups: dict[str, dict[str, _core.Matrix]] = defaultdict(dict)
    for tensor in _core.float_tensors(file):
        if (key := _KEY.fullmatch(tensor.name)) is None:
            raise ModelError(
                f"{file} has the tensor {tensor.name}, which is not LoRA's; {MERGE_IT}"
            )
        module, part = key.group("module", "part")
        if part == "bias":
            groups[f"{module}.bias"]["weight"] = tensor
        else:
            groups[f"{module}.weight"][part] = tensor
    of_text = {
        name: parts
        for name, parts in groups.items()
        if not _PREFIX.sub("", name).startswith(_IMAGES_AND_SOUND)
    }
    if not of_text:
        raise ModelError(f"{file} has no tensor for a text model; save the adapter again")
    return of_text


def _unfused(name: str, known: dict[str, str]) -> list[str]:
    """The model's names for the tensor."""
    if name in known:
        return [name]
    for whole, parts in _FUSED.items():
        pieces = [name.replace(f".{whole}.weight", f".{part}.weight") for part in parts]
        if all(piece in known for piece in pieces):
            return pieces
    raise _MismatchError(f"that has no tensor {name}")


def _checked_rank(
    name: str, parts: dict[str, _core.Matrix], shapes: list[tuple[int, int]], adapter: Adapter
) -> int:
    """0 if the tensor is only replaced."""
    rows, cols = sum(shape[0] for shape in shapes), shapes[0][1]
    own, is_dora = parts.keys() - {"weight"}, adapter.config.get("use_dora")
    if own and own not in ([_PAIR | {_MAGNITUDE}] if is_dora else [_PAIR, _TABLE_PAIR]):
        raise ModelError(
            f"the adapter has {', '.join(sorted(own))} for {name}, which is not supported; "
            f"{MERGE_IT}"
        )
    down = parts.get("lora_A") or parts.get("lora_embedding_A")
    rank = down.shape[0] if down else 0
    expected = {
        "weight": (rows, cols),
        "lora_A": (rank, cols),
        "lora_B": (rows, rank),
        "lora_embedding_A": (rank, rows),
        "lora_embedding_B": (cols, rank),
        _MAGNITUDE: (1, rows),
    }
    saved_rows, saved_cols = parts["weight"].shape if "weight" in parts else (rows, cols)
    if name.endswith((_TABLE, _HEAD)) and saved_cols == cols and saved_rows != rows:
        raise ModelError(
            f"the adapter has a vocabulary of {saved_rows:,} tokens and the model one of {rows:,}, "
            f"which is not supported; resize the model, {MERGE_IT}"
        )
    for part, tensor in parts.items():
        if tensor.shape != expected[part]:
            raise _MismatchError(f"its {tensor.name} is {tensor.shape}, not {expected[part]}")
    return rank


def _cached_merge(
    model: Path, base: _core.Checkpoint, adapter: Adapter, changes: list[_Change]
) -> Path:
    """There is one file for a pair of places, so a retrained adapter replaces what was cached."""
    places = repr((model.resolve(), adapter.folder.resolve())).encode(errors="replace")
    folder = environment.cache_dir()
    merged = folder / f"lora-{hashlib.sha256(places).hexdigest()[:16]}-merged.safetensors"
    stamp = merged.with_suffix(".stamp")

    def state() -> str:
        files = (adapter.folder / WEIGHTS, adapter.folder / hub.ADAPTER_CONFIG, merged)
        stats = [file.stat() for file in files if file.exists()]
        times = [(it.st_size, it.st_mtime_ns, it.st_ctime_ns) for it in stats]
        return repr((_VERSION, base.fingerprint(), times))

    def is_current() -> bool:
        return stamp.is_file() and stamp.read_bytes() == state().encode()

    try:
        if not is_current():
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(merged.with_suffix(".lock")):
                if not is_current():
                    tensor_files.write(merged, [it for one in changes for it in one.tensors()])
                    stamp.write_bytes(state().encode())
    except OSError as error:
        raise ModelError(
            f"cannot write to the cache folder {folder}: {error}; "
            "set CITRIC_CACHE to a writable folder with free space"
        ) from error
    return merged
