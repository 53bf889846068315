"""Files that a spreadsheet saved. Only a single column of prompts is read."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from citric_rs.errors import RequestError

SAMPLE_LINES = 100

_SEPARATORS = {".csv": ",;\t|", ".tsv": "\t"}
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')
_UNCLOSED_CELL = re.compile(r'"(?:[^"]|"")*')


def is_spreadsheet(path: Path) -> bool:
    return _suffix(path) in _SEPARATORS


def refuse_table(path: Path, first_lines: Sequence[str]) -> None:
    """Raises unless the lines that begin `path` are each a prompt."""
    if re.fullmatch(r'"?sep=."?', first_lines[0]):
        raise _refusal(path, "a line that names its separator")
    for separator in _SEPARATORS[_suffix(path)]:
        # A cell's length is of no account here, and `csv` has a limit on it.
        rows = [next(csv.reader([line[:50_000]], delimiter=separator)) for line in first_lines]
        # A title may stand above the header.
        if any(cell.strip(' "').lower() == "prompt" for row in rows[:5] for cell in row):
            raise _refusal(path, "a header")
        # Prompts have commas too, but seldom the same number in most lines.
        widths = Counter(map(len, rows))
        if any(width > 1 and count > len(rows) / 2 for width, count in widths.items()):
            raise _refusal(path, "several columns")


def prompt(path: Path, line: str) -> str:
    """The one cell of a line, without the quotes that a spreadsheet put around it."""
    if _UNCLOSED_CELL.fullmatch(line):
        raise _refusal(path, "a cell of several lines")
    cell = _QUOTED_CELL.fullmatch(line)
    return cell[1].replace('""', '"') if cell else line


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _refusal(path: Path, sign: str) -> RequestError:
    return RequestError(
        f"{path} is a table (it has {sign}), and CSV and TSV tables are not read yet. Save it as "
        'JSON Lines of {"prompt": ...}; or, if each whole line is a prompt, name it .txt'
    )
