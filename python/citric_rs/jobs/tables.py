"""The rows of CSV and TSV files, as spreadsheets save them and as people type them."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import zip_longest

from citric_rs.errors import RequestError
from citric_rs.jobs import headers
from citric_rs.jobs.headers import Header
from citric_rs.jobs.rows import CHOICE_FIELDS, REPLY_FIELDS, Row, encoding_problem, folded
from citric_rs.params import DECLARED

MOST_CELL_CHARACTERS = 1 << 24

_KNOWN_COLUMNS = frozenset(("prompt", "line", *DECLARED, *REPLY_FIELDS, *CHOICE_FIELDS))
# The text between a cell's quotes, in which a quote is doubled.
_INSIDE = r'(?:[^"]++|"")*+'

Lines = Iterator[tuple[int, str]]
"""With their numbers and their ends."""


def of_table(name: str, header: Header, lines: Lines, used: Collection[str]) -> Iterator[Row]:
    """`lines` are those below the header, and `used` the columns that make the prompt."""
    columns = _columns(name, header, used)
    # Some programs end each row with a separator, but not the header.
    usual = Counter(map(len, header.body)).most_common(1)
    widest = max(len(columns), usual[0][0] if usual else 0)
    titles = [cell.strip() for cell in header.cells]
    index = 0
    for number, cells in _records(name, header, lines):
        # Files that were joined each bring their header.
        if not "".join(cells).strip() or [it.strip() for it in cells] == titles:
            continue
        pairs = list(zip_longest(columns, cells, fillvalue=""))
        problem = None
        if len(cells) > widest or any(cell.strip() for column, cell in pairs if not column):
            problem = (
                "the row has a cell that the header has no column for; "
                f"put quotes around any cell that holds {header.separator!r}"
            )
        yield Row(index, number, {column: cell for column, cell in pairs if column}, problem)
        index += 1


def of_column(name: str, lines: Lines, column: str = "prompt") -> Iterator[Row]:
    """A single column, where no separator counts, and only a whole cell's quotes are taken off."""
    index = 0
    for number, line in lines:
        cell = line
        if re.fullmatch(f'"{_INSIDE}', line):
            cell = _rest_of_cell(name, number, line, lines)
        cell = cell.removesuffix("\n")
        quoted = re.fullmatch(f'"({_INSIDE})"', cell)
        text = quoted[1].replace('""', '"') if quoted else cell
        if text.strip() and cell.strip(headers.SEPARATORS):
            yield Row(index, number, {column: text}, encoding_problem(text), cell)
            index += 1


def column_name(cell: str) -> str:
    """A column that means something to a job gets its usual spelling. Others keep their own."""
    name = headers.name_of(cell)
    return folded(name) if folded(name) in _KNOWN_COLUMNS else name


def _columns(name: str, header: Header, used: Collection[str]) -> list[str]:
    """A name for each column, which is empty if the column is."""
    meaningful = {*map(folded, used), *DECLARED}
    columns: list[str] = []
    taken = set()
    for place, cell in enumerate(header.cells):
        _refuse_stray_bytes(name, header.lines.start + 1, cell)
        column = column_name(cell)
        if not column and any("".join(row[place : place + 1]).strip() for row in header.body):
            column = f"column_{place + 1}"
        while column and folded(column) in taken:
            if folded(column) in meaningful:
                raise RequestError(f'{name} has two columns named "{column}"; rename one')
            column += f"_{place + 1}"
        columns.append(column)
        taken.add(folded(column))
    return columns


def _records(name: str, header: Header, lines: Lines) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row, and the line where it begins."""
    unread: list[tuple[int, str]] = []
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        while pair := (unread.pop() if unread else next(lines, None)):
            _refuse_stray_bytes(name, *pair)
            taken.append(pair)
            yield pair[1]

    while True:
        reader = csv.reader(
            feed(), delimiter=header.separator, skipinitialspace=header.is_spaced, strict=True
        )
        try:
            for cells in reader:
                yield taken[0][0], cells
                taken.clear()
            return
        except csv.Error as error:
            number, line = taken[0]
            cells = line.removesuffix("\n").split("\t")
            # Many programs write TSV without quoting, so there a quote may be mere text.
            if header.separator != "\t" or len(cells) != len(header.cells):
                raise _bad_quotes(name, number, str(error)) from error
            yield number, cells
            unread += reversed(taken[1:])
            taken.clear()


def _rest_of_cell(name: str, number: int, start: str, lines: Iterable[tuple[int, str]]) -> str:
    """The whole of a cell whose first line leaves its quote open."""
    pieces, length = [start], len(start)
    for _, line in lines:
        pieces.append(line)
        length += len(line)
        if re.fullmatch(f'{_INSIDE}"\n?', line):
            return "".join(pieces)
        if length > MOST_CELL_CHARACTERS or not re.fullmatch(_INSIDE, line):
            break
    raise _bad_quotes(name, number, "its quote is never closed")


def _bad_quotes(name: str, number: int, cause: str) -> RequestError:
    if "field limit" in cause:
        cause = f"a cell has over {MOST_CELL_CHARACTERS:,} characters"
    return RequestError(
        f"cannot read the row in line {number} of {name} ({cause}). A cell that begins with a "
        'quote must end with one, and a quote inside it is written "". If each whole line is a '
        "prompt, add --format text"
    )


def _refuse_stray_bytes(name: str, number: int, text: str) -> None:
    """In some encodings, half of a character looks like a separator."""
    if problem := encoding_problem(text):
        raise RequestError(f"in line {number} of {name}, {problem}")
