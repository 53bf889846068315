"""Lays a QTEA checkpoint over its base model, by way of a copy in safetensors in the cache."""

import hashlib
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from citric_rs import _core
from citric_rs.errors import CitricError, ModelError
from citric_rs.sources import torch_files
from citric_rs.support import environment, tensor_files

_TENSORS = {
    "ternary": ("U8", np.uint8),
    "group_alpha": ("F32", np.float32),
    "group_beta": ("F32", np.float32),
    "col_v": ("F32", np.float32),
    "salient_cols": ("I32", np.int32),
    "residual_value": ("U8", np.uint8),
    "residual_index": ("U8", np.uint8),
    "residual_scale": ("F32", np.float32),
}

# The cosine between a matrix and its ternary form is about 0.85. Between strangers it is 0.
_LEAST_LIKENESS = 0.3
_COMPARED_ROWS = 32

# Tensors may share their bytes, but not so many that the copy fills the disk.
_MOST_REUSE = 16


def lay_over(model: Path, checkpoint: Path) -> _core.Checkpoint:
    weights = _core.Checkpoint(model)
    base = weights.float_tensors() if weights.metadata("general.") is None else None
    if base is None:
        raise ModelError(
            f"a QTEA checkpoint needs its float base model in safetensors, which {model} is not"
        )
    stranger = f"{checkpoint} is for another model than {model}"
    way_out = "load it over the model that it was made from"
    copy = _cached_copy(checkpoint)
    try:
        laid = _core.Checkpoint(model, copy)
    except ModelError as error:
        copy.unlink(missing_ok=True)
        raise ModelError(f"{stranger}, or damaged ({error}); {way_out}") from error

    originals = {matrix.name: matrix for matrix in base}
    projections = [matrix for matrix in laid.matrices() if not matrix.is_auxiliary]
    for matrix in projections:
        if matrix.name in originals:
            raise ModelError(f"{stranger}: it lacks {matrix.name}; {way_out}")
    likeness = [
        _cosine(matrix, originals[matrix.name.replace("qtea.ternary", "weight")])
        for matrix in projections[:7]
    ]
    if np.median(likeness) < _LEAST_LIKENESS:
        raise ModelError(f"{stranger}: the shapes fit, but the weights are unrelated; {way_out}")
    return laid


def _cosine(first: _core.Matrix, second: _core.Matrix) -> float:
    a, b = (matrix.read(0, _COMPARED_ROWS).ravel() for matrix in (first, second))
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-30))


def _cached_copy(checkpoint: Path) -> Path:
    stat, folder = checkpoint.stat(), environment.cache_dir()
    place, state = (
        hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
        for facts in (checkpoint.resolve(), (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    )
    copy = folder / f"qtea-{place}-{state}.safetensors"
    if copy.exists():
        return copy
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            layers = torch_files.load(archive)["layers"]
            tensors = [tensor for name in layers for tensor in _tensors(name, layers[name])]
            parts = (layer[key] for layer in layers.values() for key in _TENSORS)
            if sum(part.member.file_size for part in parts) > _MOST_REUSE * stat.st_size:
                raise ValueError("its tensors are far larger than the file")
            try:
                folder.mkdir(parents=True, exist_ok=True)
                for stale in set(folder.glob(f"qtea-{place}-*")) - {copy}:
                    stale.unlink(missing_ok=True)
                tensor_files.write(copy, tensors)
            except OSError as error:
                raise ModelError(
                    f"cannot write to the cache folder {folder}: {error}; "
                    "set CITRIC_CACHE to a writable folder with free space"
                ) from error
    except CitricError:
        raise
    except Exception as error:  # A pickle can build any structure, and fail in any way.
        raise ModelError(
            f"{checkpoint} is not a whole QTEA checkpoint ({type(error).__name__}: {error}). "
            "It should be the .pt file that QTEA saves; download it again"
        ) from error
    return copy


def _tensors(name: str, layer: Mapping[str, Any]) -> Iterator[tensor_files.Tensor]:
    def pieces(tensor: torch_files.Tensor, dtype: type) -> Iterator[NDArray[Any]]:
        yield tensor.read().astype(dtype, casting="same_kind")

    if (layer["group_size"], layer["residual_group"]) != (128, 4):
        raise ModelError(
            f"{name} must have a group_size of 128 and a residual_group of 4; "
            "quantise with QTEA's defaults"
        )
    for key, (stored, dtype) in _TENSORS.items():
        yield tensor_files.Tensor(
            f"{name}.qtea.{key}", stored, layer[key].shape, pieces(layer[key], dtype)
        )
