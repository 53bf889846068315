"""How records lie in an output: as JSON Lines, or as the rows of a table."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from citric_rs.jobs.rows import Record, Row, is_null, with_line_aside

# A spreadsheet may trim a cell first, and may take the full-width signs for the plain ones.
_FORMULA = re.compile(r"[\t\r]|[\s\0]*[-+=@\uff0d\uff0b\uff1d\uff20]")
_NUMBER = re.compile(r"\s*[-+]?\d+([.,]\d+)*([eE][-+]?\d+)?%?\s*")


class Layout(Protocol):
    header: bytes

    def encode(self, record: Record) -> bytes: ...

    def split(self, lines: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
        """The bytes of each record, and whether they are whole."""

    def may_begin(self, data: bytes, row: Row | None) -> bool:
        """Whether `data` can be a record for `row` that was cut short."""

    def decode(self, data: bytes, row: Row) -> Record | None:
        """None if `data` is no record for `row`."""


class JsonLines:
    header = b""

    def __init__(self, choices: Sequence[str] = ()) -> None:
        self._choices = list(choices)

    def encode(self, record: Record) -> bytes:
        # A surrogate becomes its JSON escape.
        return _as_json(record).encode(errors="backslashreplace") + b"\n"

    def split(self, lines: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
        return ((line, line.endswith(b"\n")) for line in lines)

    def may_begin(self, data: bytes, row: Row | None) -> bool:
        # A crash can leave zeros where a file was about to grow.
        return data.startswith((b"{", b"\0"))

    def decode(self, data: bytes, row: Row) -> Record | None:
        try:
            record = json.loads(data)
        except (ValueError, RecursionError):
            return None
        if not isinstance(record, dict):
            return None
        if "error" in record:
            expected = row.failure(record["error"])
        elif row.results[0] in record and self._has_the_choices(record):
            expected = row.passed_through()
        else:
            return None
        # Version 0.1.0 took a cell's quotes for part of the prompt.
        if row.cell is not None and record.get("prompt") == row.cell:
            expected["prompt"] = row.cell
        found = {key: record.get(key) for key in expected}
        return record if _as_json(found) == _as_json(expected) else None

    def _has_the_choices(self, record: Record) -> bool:
        found = record.get("probabilities")
        return not self._choices or (isinstance(found, dict) and list(found) == self._choices)


class Table:
    """Every cell is quoted, so none falls apart in a spreadsheet that also splits at semicolons."""

    def __init__(
        self, separator: str, rows: Iterable[Row], results: Sequence[str], choices: Sequence[str]
    ) -> None:
        """The header needs all the `rows`, since each may bring fields of its own."""
        self._separator, self._results, self._choices = separator, results, choices
        own = (key for row in rows for key in with_line_aside(row.passed_through()))
        self._own = list(dict.fromkeys(own))
        names = [*self._own, *results, *(f"p({choice})" for choice in choices)]
        # Without a byte-order mark, Excel reads the system's code page.
        self.header = "\ufeff".encode() + self._line(names)

    def encode(self, record: Record) -> bytes:
        own = record if "error" in record else with_line_aside(record)
        values = [own.get(key) for key in (*self._own, *self._results)]
        return self._line(
            [*values, *(record.get("probabilities", {}).get(it) for it in self._choices)]
        )

    def split(self, lines: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
        pieces, quotes = [], 0
        for line in lines:
            pieces.append(line)
            quotes += line.count(b'"')
            if quotes % 2 == 0 and line.endswith(b"\n"):
                yield b"".join(pieces), True
                pieces.clear()
        if pieces:
            yield b"".join(pieces), False

    def may_begin(self, data: bytes, row: Row | None) -> bool:
        if row is None:
            return False
        own = with_line_aside(row.passed_through())
        start = self._line([own.get(key) for key in self._own]).removesuffix(b"\r\n")
        return data.startswith(start) or start.startswith(data.rstrip(b"\0"))

    def decode(self, data: bytes, row: Row) -> Record | None:
        try:
            (cells,) = csv.reader([data.decode()], delimiter=self._separator)
        except (ValueError, csv.Error):
            return None
        width = len(self._own) + len(self._results) + len(self._choices)
        if len(cells) != width or not self.may_begin(data, row):
            return None
        results = zip(self._results, cells[len(self._own) :], strict=False)
        return {key: cell for key, cell in results if cell}

    def _line(self, values: Iterable[Any]) -> bytes:
        line = io.StringIO()
        writer = csv.writer(line, delimiter=self._separator, quoting=csv.QUOTE_ALL)
        writer.writerow(map(_cell, values))
        return line.getvalue().encode(errors="backslashreplace")


def _cell(value: Any) -> str:
    """An apostrophe keeps text from being run as a formula."""
    if is_null(value):
        return ""
    text = value if isinstance(value, str) else _as_json(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _as_json(value: Any) -> str:
    """JSON has no NaN and no infinity, so they become null."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        return _as_json(json.loads(json.dumps(value), parse_constant=lambda _: None))
