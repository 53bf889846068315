"""Every text that a command reads, from a file or a pipe, as people save it."""

import gzip
import io
import json
import logging
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from citric_rs.errors import RequestError

logger = logging.getLogger(__name__)


def lines(
    source: Path | IO[bytes], *, errors: str = "strict", encoding: str | None = None
) -> Iterator[str]:
    """Each line, ending in a plain newline if it ends in any. `errors` is as for `open`.

    The text is UTF-8, UTF-16 or UTF-32 unless `encoding` names another, and may be gzipped. An open
    file is left open.
    """
    name = source if isinstance(source, Path) else getattr(source, "name", "the input")
    name = "standard input" if name == "<stdin>" else name
    try:
        with ExitStack() as stack:
            file: Any = (
                stack.enter_context(source.open("rb")) if isinstance(source, Path) else source
            )
            if not hasattr(file, "peek"):
                file = io.BufferedReader(io.BytesIO(file.read()))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.open(file))
            # This goes by a byte-order mark, or the zero bytes of a first Latin character. Unlike a
            # statistical detector, it never takes one code page for another.
            text = io.TextIOWrapper(file, encoding or json.detect_encoding(file.peek(4)), errors)
            stack.callback(text.detach)
            has_warned = False
            for line in text:
                if "\0" in line and not has_warned:
                    has_warned = True
                    logger.warning("%s holds zero bytes; if it is not UTF-8, save it so", name)
                yield line
    except UnicodeError as error:
        raise RequestError(
            f"{name} is not {encoding or 'UTF-8'} text ({error}); save it as UTF-8"
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        raise RequestError(
            f"cannot read {name}: {getattr(error, 'strerror', 0) or error}"
        ) from error


def read(source: Path | IO[bytes]) -> str:
    """The whole text."""
    return "".join(lines(source))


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
