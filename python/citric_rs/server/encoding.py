"""JSON in pieces, so that a large response is never built or encoded in one go."""

import json
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

_RUN_ITEMS = 256
_PIECE_BYTES = 1 << 18
# Stands for an `EncodedList` until the JSON around it is written. No client can guess it.
_PLACEHOLDER = uuid.uuid4().hex


@dataclass
class EncodedList:
    """A JSON array whose items are encoded already. Several choices may share its runs."""

    runs: list[bytes] = field(default_factory=list)

    @classmethod
    def of(cls, items: Sequence[Any]) -> "EncodedList":
        starts = range(0, len(items), _RUN_ITEMS)
        return cls([json.dumps(items[at : at + _RUN_ITEMS])[1:-1].encode() for at in starts])


def encode(value: Json) -> list[bytes]:
    lists: list[EncodedList] = []

    def put_aside(items: EncodedList) -> str:
        lists.append(items)
        return _PLACEHOLDER

    text = json.dumps(value, default=put_aside).encode()
    first, *rest = text.split(f'"{_PLACEHOLDER}"'.encode())
    parts = [first]
    for items, after in zip(lists, rest, strict=True):
        parts += [b"[", *[part for run in items.runs for part in (b", ", run)][1:], b"]", after]
    return parts


def event(value: Json) -> list[bytes]:
    return [b"data: ", *encode(value), b"\n\n"]


def named_event(value: Json) -> list[bytes]:
    """Named after its type."""
    return [f"event: {value['type']}\n".encode(), *event(value)]


def in_pieces(parts: Iterable[bytes]) -> Iterator[bytes]:
    """The parts, joined to a size that suits one write."""
    piece = bytearray()
    for part in parts:
        piece += part
        if len(piece) >= _PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    if piece:
        yield bytes(piece)
