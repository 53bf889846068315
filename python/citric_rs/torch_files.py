"""Reads what `torch.save` wrote, without `torch` and without running code from the file.

Such a file is a zip of one pickle and the tensors' bytes. A pickle may name any function to call.
Here it gets stand-ins for the few that describe tensors, and an error for all others.
"""

import math
import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from citric_rs.errors import ModelError

# FP8 is handed over as its bytes.
_DTYPES = {
    "torch.ByteStorage": "u1",
    "torch.storage.UntypedStorage": "u1",
    "torch.float8_e4m3fn": "u1",
    "torch.IntStorage": "<i4",
    "torch.LongStorage": "<i8",
    "torch.HalfStorage": "<f2",
    "torch.FloatStorage": "<f4",
}


@dataclass(frozen=True)
class Tensor:
    """A tensor that has not been read yet."""

    archive: zipfile.ZipFile
    member: str
    dtype: np.dtype[Any]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def read(self) -> NDArray[Any]:
        data, size = self.archive.read(self.member), self.dtype.itemsize
        if math.prod(self.shape) * size > len(data):
            raise ValueError(f"{self.member} is smaller than its tensor")
        strides = [stride * size for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, data, self.offset * size, strides)


def load(archive: zipfile.ZipFile) -> Any:
    """The saved object, whose tensors can be read while `archive` stays open."""
    names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
    if len(names) != 1:
        raise ValueError("it holds no data.pkl")
    folder = names[0].removesuffix("data.pkl")

    def tensor(storage: Any, offset: int, shape: Any, strides: Any, *rest: Any) -> Tensor:
        # The third version of this call gives the element type after two arguments of no use here.
        dtype = rest[2] if len(rest) > 2 and isinstance(rest[2], str) else storage[1]
        member = f"{folder}data/{storage[2]}"
        return Tensor(
            archive, member, np.dtype(_DTYPES[dtype]), offset, tuple(shape), tuple(strides)
        )

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            match f"{module}.{name}":
                case "torch._utils._rebuild_tensor_v2" | "torch._utils._rebuild_tensor_v3":
                    return tensor
                case "collections.OrderedDict":
                    return OrderedDict
                case known if known in _DTYPES:
                    return known
                case other:
                    raise ModelError(
                        f"{archive.filename} names {other}, which could run code and is refused. "
                        "Save the checkpoint with only tensors, numbers and strings in dicts"
                    )

        def persistent_load(self, pid: Any) -> Any:
            return pid

    with archive.open(names[0]) as file:
        return Reader(file).load()
