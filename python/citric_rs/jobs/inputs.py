"""A job's input: which form it has, and its rows."""

import csv
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Literal

from citric_rs.errors import RequestError
from citric_rs.jobs import headers, json_rows, tables
from citric_rs.jobs.headers import Header
from citric_rs.jobs.rows import Row, encoding_problem, folded, is_null
from citric_rs.jobs.template import Template
from citric_rs.support import text_files

Format = Literal["csv", "json", "text"]

_SAMPLE_LINES = 200
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".parquet")


@dataclass(frozen=True)
class Input:
    path: Path | None
    """None is standard input."""
    note: Callable[[str], None]
    """Hears what a person should know about how the file was understood."""
    results: tuple[str, ...]
    """The fields that the job adds to each row."""
    format: Format | None = None
    """By default the name tells, or else the first lines."""
    encoding: str | None = None
    template: Template | None = None
    first_prompt: str | None = None
    """That of an output which is resumed."""

    @property
    def name(self) -> str:
        return "standard input" if self.path is None else str(self.path)

    @property
    def is_pipe(self) -> bool:
        """Whether it can be read only once."""
        return self.path is None or not self.path.is_file()

    def __iter__(self) -> Iterator[Row]:
        if self._suffix in _WORKBOOKS and self.format is None:
            raise RequestError(f"{self.name} is no text file; save it as CSV, or as JSON Lines")
        csv.field_size_limit(tables.MOST_CELL_CHARACTERS)
        source = self.path or sys.stdin.buffer
        errors = "strict" if self.encoding else "surrogateescape"
        read = text_files.lines(source, errors=errors, encoding=self.encoding)
        # Files that were joined have a byte-order mark where each began.
        lines = (line.lstrip("\ufeff") for line in read)
        first = _first_lines(lines)
        if "".join(first).strip():
            complete = self.template.fill if self.template else _with_prompt
            for row in self._parse(first, chain(first, lines)):
                yield replace(complete(row), results=self.results)

    @property
    def _suffix(self) -> str:
        return Path(self.name.lower().removesuffix(".gz")).suffix

    @property
    def _is_spreadsheet(self) -> bool:
        return self.format == "csv" or self._suffix in (".csv", ".tsv")

    @property
    def _columns(self) -> Sequence[str]:
        """Those that make the prompt."""
        return self.template.names if self.template else ["prompt"]

    def _parse(self, first: list[str], lines: Iterator[str]) -> Iterator[Row]:
        is_json = self.format == "json"
        if self.format is None and self._suffix != ".txt":
            is_named = self.path is not None and text_files.is_json_lines(self.path)
            is_json = is_named or _opening(first).lstrip().startswith("{")
            is_json |= not self._is_spreadsheet and json_rows.begins_array(first)
        if is_json and json_rows.begins_array(first):
            return json_rows.of_array(self.name, lines)
        if is_json:
            return json_rows.of_lines(_filled(lines))
        if self.format == "text":
            return _of_text(lines)
        return self._parse_table(first, lines)

    def _parse_table(self, first: list[str], lines: Iterator[str]) -> Iterator[Row]:
        """Without the header that is sought, each line is a prompt."""
        opening = _opening(first)
        if separator := headers.declared_separator(first[0]):
            first = ["\n", *first[1:]]
        header = headers.find(first, self._columns, separator)
        usual = "\t" if self._suffix in (".tsv", ".txt") else headers.SEPARATORS
        split_row = headers.first_of_columns(first, separator or usual)
        # Version 0.1.0 took each line of a table for a prompt, and a job ends as it began.
        if self.first_prompt == opening and (separator or header or split_row):
            return _of_text(lines)
        if header is not None and self._is_table(header):
            return self._below(header, first, lines)
        self._check_headless(first, split_row)
        if self._is_spreadsheet:
            self.note(
                f"{self.name} has no header `prompt`, so each line is a prompt, "
                f"beginning with {_opening(first)[:60]!r}"
            )
            return tables.of_column(self.name, islice(enumerate(lines, 1), bool(separator), None))
        return _of_text(lines)

    @property
    def _needs_header(self) -> bool:
        """A line of text has only the field `prompt`."""
        return set(map(folded, self._columns)) != {"prompt"}

    def _is_table(self, header: Header) -> bool:
        """Under another name than a table's, a file needs better evidence."""
        if self._is_spreadsheet or self._needs_header:
            return True
        if self._suffix == ".txt":
            is_prose = header.is_spaced or header.separator == ":"
            return header.is_borne_out and not is_prose
        return header.is_borne_out or not (header.has_title or header.is_spaced)

    def _below(self, header: Header, first: list[str], lines: Iterator[str]) -> Iterator[Row]:
        number = header.lines.start + 1
        if header.has_title and len(header.cells) == 1 and not self._needs_header:
            raise RequestError(
                f'line {number} of {self.name} is "prompt". If that is the header, delete the '
                "title above it; if each line is a prompt, add --format text"
            )
        if header.has_title:
            self.note(
                f"the header of {self.name} is in line {number}. The title above it, "
                f"{_opening(first)[:60]!r}, is passed over"
            )
        body = islice(enumerate(lines, 1), header.lines.stop, None)
        if len(header.cells) == 1:
            rows = tables.of_column(self.name, body, tables.column_name(header.cells[0]))
        else:
            rows = tables.of_table(self.name, header, body, self._columns)
        # In a table, a column named `messages` is data like any other.
        return rows if self.template else map(Template("{prompt}").fill, rows)

    def _check_headless(self, first: list[str], row: list[str] | None) -> None:
        """`row` is the first of several cells, if the lines look like a table."""
        if row is None and not self._needs_header:
            return
        cells = [headers.name_of(cell)[:40] for cell in (row or [_opening(first)])[:30]]
        if problem := encoding_problem("".join(cells)):
            raise RequestError(f"at the top of {self.name}, {problem}")
        found, shown = set(map(folded, cells)), ", ".join(map(repr, cells))
        if self._needs_header:
            missing = [name for name in self._columns if folded(name) not in found]
            name = (missing or self._columns)[0]
            raise RequestError(
                f"{self.name} has no column {name!r} for --template; its first row is {shown}. "
                f"If the braces are mere text, write {{{{{name}}}}}"
            )
        problem = f"{self.name} is a table, it seems, but has no column `prompt`; it begins {shown}"
        way_out = "Name a column so, or give --template with columns in braces"
        if self._is_spreadsheet:
            raise RequestError(f"{problem}. {way_out}; if each line is a prompt, add --format text")
        if sum(bool(line.strip()) for line in first) > 1:
            self.note(
                f"{problem}. Each whole line is taken for a prompt. {way_out} to read its columns"
            )


def _first_lines(lines: Iterator[str]) -> list[str]:
    """Enough to judge a file by, however many blank lines come first."""
    first = []
    for line in lines:
        first.append(line)
        if line.strip():
            break
    return [*first, *islice(lines, _SAMPLE_LINES)]


def _opening(lines: Iterable[str]) -> str:
    return next((text for _, text in _filled(lines)), "")


def _filled(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers and without their ends."""
    return ((number, it.removesuffix("\n")) for number, it in enumerate(lines, 1) if it.strip())


def _of_text(lines: Iterable[str]) -> Iterator[Row]:
    for index, (number, text) in enumerate(_filled(lines)):
        yield Row(index, number, {"prompt": text}, encoding_problem(text))


def _with_prompt(row: Row) -> Row:
    has_one = is_null(row.fields.get("prompt")) != is_null(row.fields.get("messages"))
    if row.problem is None and row.prompt is None and not has_one:
        return replace(row, problem='the row needs either "prompt" or "messages"')
    return row
