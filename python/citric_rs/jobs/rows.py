"""The rows of a job's input."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from citric_rs.jobs import tables
from citric_rs.support import json_values, text_files

Record = dict[str, Any]

# What a job adds to a row. A field of the row with one of these names is kept as `input_NAME`.
_RESULTS = ("text", "finish_reason", "error", "reasoning", "tool_calls", "token_logprobs")

# Bytes that are not UTF-8 are read as these surrogates, so that they fail their row and no other.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Row:
    index: int
    """Among the rows, so blank lines do not count."""
    line: int
    fields: Record
    problem: str | None = None
    cell: str | None = None
    """A spreadsheet's line as it was saved, with any quotes."""

    def passed_through(self) -> Record:
        record = {key: value for key, value in self.fields.items() if key not in _RESULTS}
        for key in _RESULTS:
            if key in self.fields:
                _keep_aside(record, key, self.fields[key])
        return record

    def failure(self, message: str) -> Record:
        record = self.passed_through()
        if "line" in record:
            _keep_aside(record, "line", record.pop("line"))
        return record | {"line": self.line, "error": message}


def _keep_aside(record: Record, key: str, value: Any) -> None:
    key = f"input_{key}"
    while key in record:
        key = f"input_{key}"
    record[key] = value


def is_null(value: Any) -> bool:
    """NaN is what a data frame writes for an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def read(path: Path) -> Iterator[Row]:
    """JSON Lines if the name or the first row says so, and otherwise a prompt on each line."""
    lines = _filled_lines(path)
    is_spreadsheet = tables.is_spreadsheet(path)
    if not (first := list(islice(lines, tables.SAMPLE_LINES if is_spreadsheet else 1))):
        return
    is_json = text_files.is_json_lines(path) or (
        first[0][1].lstrip().startswith("{") and not path.name.lower().endswith((".txt", ".txt.gz"))
    )
    if is_spreadsheet and not is_json:
        tables.refuse_table(path, [text for _, text in first])
    for index, (number, text) in enumerate(chain(first, lines)):
        cell = text if is_spreadsheet and not is_json else None
        prompt = text if cell is None else tables.prompt(path, cell)
        fields, problem = _parse(text) if is_json else ({"prompt": prompt}, None)
        if _STRAY_BYTE.search(text):
            problem = "the line is not UTF-8 text; save the file as UTF-8"
        yield Row(index, number, fields, problem, cell)


def _filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    for number, line in enumerate(text_files.lines(path, errors="surrogateescape"), 1):
        # Files that were joined have a byte-order mark where each began.
        if (text := line.removesuffix("\n").lstrip("\ufeff")).strip():
            yield number, text


def _parse(text: str) -> tuple[Record, str | None]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        if text.strip() in ("[", "{"):
            return {}, "a row must be on one line; `jq -c '.[]'` turns a JSON array into JSON Lines"
        return {}, f"the line is not JSON: {error}"
    if isinstance(fields, list):
        return {}, "a row must be an object; `jq -c '.[]'` turns a JSON array into JSON Lines"
    if not isinstance(fields, dict):
        return {}, 'the line must be an object, like {"prompt": "..."}'
    if json_values.is_deeper(fields, json_values.MOST_DEPTH):
        return {}, f"the row is nested more than {json_values.MOST_DEPTH} deep"
    if is_null(fields.get("prompt")) == is_null(fields.get("messages")):
        return fields, 'the row needs either "prompt" or "messages"'
    return fields, None
