"""Writes safetensors piece by piece. The `safetensors` package would need it all in memory."""

from __future__ import annotations

import json
import math
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

if TYPE_CHECKING:
    from numpy.typing import NDArray

_DTYPES = {"uint8": "U8", "uint16": "U16", "int32": "I32", "float16": "F16", "float32": "F32"}
_BYTES = {"U8": 1, "U16": 2, "F16": 2, "BF16": 2, "I32": 4, "F32": 4}


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    pieces: Iterable[NDArray[Any]]
    """Its elements in order. They are asked for when their turn comes."""

    @classmethod
    def of(cls, name: str, array: NDArray[Any]) -> Tensor:
        return cls(name, _DTYPES[array.dtype.name], array.shape, [array])


def write(path: Path, tensors: Sequence[Tensor]) -> None:
    header, end = {}, 0
    for tensor in tensors:
        start, end = end, end + math.prod(tensor.shape) * _BYTES[tensor.dtype]
        entry = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
        header[tensor.name] = entry
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors:
            for piece in tensor.pieces:
                file.write(piece.ravel().data)


@contextmanager
def replacing(path: Path, *, sync: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole, or else vanishes."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
