"""Text files as people save them: with a byte-order mark, in UTF-16, with CRLF, or gzipped."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from citric_rs.errors import RequestError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def lines(path: Path, *, errors: str = "strict") -> Iterator[str]:
    """Each line, ending in a plain newline if it ends in any. `errors` is as for `open`."""
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.open(file))
            yield from stack.enter_context(io.TextIOWrapper(file, _encoding(file.peek(4)), errors))
    except UnicodeError as error:
        raise RequestError(f"{path} is not Unicode text ({error}); save it as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise RequestError(
            f"cannot read {path}: {getattr(error, 'strerror', 0) or error}"
        ) from error


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero half of a Latin character.
    return {0: "utf-16-be", 1: "utf-16-le"}.get(start[:2].find(0), "utf-8-sig")


def is_json_lines(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json"))


def records(path: Path) -> Iterator[tuple[int, Any]]:
    """Each value of a JSON Lines file, with its line number."""
    for number, line in enumerate(lines(path), 1):
        try:
            if line.strip():
                yield number, json.loads(line)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"{path}, line {number}, is not JSON: {error}") from error


def texts(path: Path) -> Iterator[str]:
    """The `text` of each record of a JSON Lines file."""
    for number, record in records(path):
        match record:
            case str(text) | {"text": str(text)}:
                yield text
            case _:
                raise RequestError(f'{path}, line {number}, must be like {{"text": "..."}}')
