"""Reads what `torch.save` wrote, without `torch` and without running code from the file.

Such a file is a zip of one pickle and the tensors' bytes. Python's own unpickler can be made to
crash or to fill memory even if it may call nothing, so the few opcodes needed are followed here.
"""

import math
import pickletools
import zipfile
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from citric_rs.errors import ModelError

# A model of a hundred layers takes about 1 MB.
_MOST_PICKLE_BYTES = 8 << 20
_MOST_DIMENSIONS = 4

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
_REBUILDERS = ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")
_ORDERED_DICT = "collections.OrderedDict"

_LITERALS = ("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(frozen=True)
class Tensor:
    """A tensor that has not been read yet."""

    archive: zipfile.ZipFile
    member: zipfile.ZipInfo
    dtype: np.dtype[Any]
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def read(self) -> NDArray[Any]:
        data, size = self.archive.read(self.member), self.dtype.itemsize
        if math.prod(self.shape) * size > len(data):
            raise ValueError(f"{self.member.filename} is smaller than its tensor")
        strides = [stride * size for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, data, self.offset * size, strides)


def load(archive: zipfile.ZipFile) -> Any:
    """The saved object, whose tensors can be read while `archive` stays open."""
    members = archive.infolist()
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise ValueError("it has been compressed, which torch.save does not do")
    pickles = [member for member in members if member.filename.endswith("/data.pkl")]
    if len(pickles) != 1:
        raise ValueError("it holds no data.pkl")
    if pickles[0].file_size > _MOST_PICKLE_BYTES:
        raise ValueError(f"its data.pkl has more than {_MOST_PICKLE_BYTES} bytes")
    machine = _Machine(archive, pickles[0].filename.removesuffix("data.pkl"))
    for opcode, argument, _ in pickletools.genops(archive.read(pickles[0])):
        machine.follow(opcode.name, argument)
    return machine.stack.pop()


class _Machine:
    """Builds dicts, lists, tuples and tensors. A name that the pickle imports stays a string."""

    def __init__(self, archive: zipfile.ZipFile, folder: str) -> None:
        self.stack: list[Any] = []
        self._archive, self._folder = archive, folder
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def follow(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "PROTO" | "FRAME" | "STOP" | "BINPERSID":
                pass
            case _ if opcode in _LITERALS:
                stack.append(argument)
            case _ if opcode in _CONSTANTS:
                stack.append(_CONSTANTS[opcode])
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if opcode == "EMPTY_DICT" else [])
            case "MARK":
                self._marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(None if opcode == "TUPLE" else int(opcode[-1]))))
            case "APPEND" | "APPENDS":
                items = self._pop(1 if opcode == "APPEND" else None)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2 if opcode == "SETITEM" else None)
                # Hashing a nested tuple can overflow the stack, or take for ever.
                if not all(isinstance(key, str) for key in items[::2]):
                    raise ValueError("a dict has a key that is not a string")
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(self._known(".".join(argument.split() if argument else self._pop(2))))
            case "REDUCE":
                stack.append(self._call(*self._pop(2)))
            case _:
                raise ValueError(f"its pickle has the opcode {opcode}")

    def _pop(self, count: int | None) -> list[Any]:
        """The last `count` items, or all since the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        items, self.stack[start:] = self.stack[start:], []
        return items

    def _known(self, name: str) -> str:
        if name not in (*_DTYPES, *_REBUILDERS, _ORDERED_DICT):
            raise ModelError(
                f"{self._archive.filename} names {name}, which could run code and is refused. "
                "Save the checkpoint with only tensors, numbers and strings in dicts"
            )
        return name

    def _call(self, function: Any, arguments: Any) -> Any:
        match function, arguments:
            case str(), () if function == _ORDERED_DICT:
                return {}
            case str(), ((_, str(dtype), str(key), *_), int(offset), shape, strides, *_) if (
                function in _REBUILDERS and _are_sizes(shape) and _are_sizes(strides)
            ):
                # The third version names the element type after two arguments of no use here.
                if len(arguments) > 6 and isinstance(arguments[6], str):
                    dtype = arguments[6]
                member = self._archive.getinfo(f"{self._folder}data/{key}")
                element = np.dtype(_DTYPES[dtype])
                return Tensor(self._archive, member, element, offset, shape, strides)
        raise ValueError("its pickle makes something other than a tensor or a dict")


def _are_sizes(sizes: Any) -> bool:
    is_short = isinstance(sizes, tuple) and len(sizes) <= _MOST_DIMENSIONS
    return is_short and all(type(size) is int and 0 <= size < 1 << 32 for size in sizes)
