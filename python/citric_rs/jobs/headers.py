"""What a file's first lines show: whether it is a table, with which separator and header."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from citric_rs.jobs.rows import folded

SEPARATORS = ",;\t|"
# These count only in a header that has no space after them, as `Prompt: a poem` has.
_RARE_SEPARATORS = ":^~\x1f"
_MOST_TITLE_ROWS = 20
_MOST_WORDS_OF_NAME = 3


@dataclass(frozen=True)
class Header:
    cells: list[str]
    separator: str
    lines: range
    """Its own, among the first lines."""
    has_title: bool
    body: list[list[str]]
    """The rows below it, as far as the first lines go."""

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each separator, as in a table that was typed."""
        return len(self.cells) > 1 and all(cell[:1] in (" ", "") for cell in self.cells[1:])

    @property
    def is_borne_out(self) -> bool:
        """Whether it has several columns, and most rows below it agree."""
        width = len(self.cells)
        # A row may leave its last cells out. But spaces make this look like prose, with commas.
        fitting = sum(len(row) == width if self.is_spaced else len(row) > 1 for row in self.body)
        return width > 1 and 2 * fitting >= len(self.body) > 0


def name_of(cell: str) -> str:
    """Quotes are left on a cell if a space stood before them."""
    return " ".join(cell.split()).strip('"').strip()


def declared_separator(line: str) -> str | None:
    """Excel reads a first line like `sep=;`."""
    match = re.fullmatch(r'"?sep=([^"])"?[,;\t]*', line.strip("\n "), re.IGNORECASE)
    return match[1] if match else None


def find(lines: Sequence[str], names: Collection[str], separator: str | None) -> Header | None:
    """The row that has a column for each of `names`. Only a title may stand above it."""
    wanted = set(map(folded, names))
    found = [
        header
        for it in separator or SEPARATORS + _RARE_SEPARATORS
        for header in _candidates(lines, it)
        if wanted <= {folded(name_of(cell)) for cell in header.cells}
        # A line of prose, among prompts, may have the word between two commas.
        and (header.is_borne_out or not header.has_title or len(header.cells) == 1)
        and (separator or it in SEPARATORS or (header.is_borne_out and not header.is_spaced))
    ]

    def merit(header: Header) -> tuple[bool, bool, int, int]:
        # A title may be a column's name too, but it stands alone in its row.
        has_neighbours = header.is_borne_out and sum(bool(it.strip()) for it in header.cells) > 1
        fitting = sum(len(row) == len(header.cells) for row in header.body)
        return has_neighbours, header.is_borne_out, -header.lines.start, fitting

    return max(found, key=merit, default=None)


def first_of_columns(lines: Sequence[str], separators: str) -> list[str] | None:
    """If the lines have several columns, rather than commas in their prose, the first such row."""
    found = []
    for separator in separators:
        rows = [cells for _, cells in _rows(lines, separator)]
        split = [row for row in rows if len(row) > 1]
        if 2 * len(split) <= len(rows):
            continue
        ((width, count),) = Counter(map(len, split)).most_common(1)
        first = next(row for row in split if len(row) == width)
        spaced = sum(map(_has_spaced_cell, split))
        is_prose = separator in ",;" and 2 * spaced > len(split) and _has_spaced_cell(split[0])
        if not is_prose or (2 * count > len(rows) and all(map(_may_be_name, first))):
            found.append((count, first))
    return max(found, default=(0, None))[1]


def _has_spaced_cell(row: Sequence[str]) -> bool:
    return any(cell.startswith(" ") for cell in row[1:])


def _may_be_name(cell: str) -> bool:
    return len(cell.split()) <= _MOST_WORDS_OF_NAME and not cell.endswith((".", "?", "!"))


def _candidates(lines: Sequence[str], separator: str) -> Iterator[Header]:
    rows = _rows(lines, separator)
    for index, (span, cells) in enumerate(rows[: _MOST_TITLE_ROWS + 1]):
        yield Header(cells, separator, span, index > 0, [row for _, row in rows[index + 1 :]])


def _rows(lines: Sequence[str], separator: str) -> list[tuple[range, list[str]]]:
    """Those that are not empty, each with its lines."""
    reader, start, rows = csv.reader(lines, delimiter=separator), 0, []
    with suppress(csv.Error):  # A cell that is too long is reported when the rows are read.
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows.append((range(start, reader.line_num), cells))
            start = reader.line_num
    return rows
