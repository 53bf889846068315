"""The rows of a job's input."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from citric_rs import text_files

Record = dict[str, Any]

# What a job adds to a row. A field of the row with one of these names is kept as `input_NAME`.
_RESULTS = ("text", "finish_reason", "error", "reasoning", "tool_calls", "token_logprobs")


@dataclass(frozen=True)
class Row:
    index: int
    """Among the rows, so blank lines do not count."""
    line: int
    fields: Record
    problem: str | None = None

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


def read(path: Path) -> Iterator[Row]:
    """JSON Lines if the name or the first row says so, and otherwise a prompt on each line."""
    is_json: bool | None = None
    if text_files.is_json_lines(path) or path.name.lower().endswith((".txt", ".txt.gz")):
        is_json = text_files.is_json_lines(path)
    # Bytes that are not UTF-8 become surrogates, which fail their own row and no other.
    lines = enumerate(text_files.lines(path, errors="surrogateescape"), 1)
    # Files that were joined have a byte-order mark where each began.
    texts = ((number, line.removesuffix("\n").lstrip("\ufeff")) for number, line in lines)
    for index, (number, text) in enumerate(pair for pair in texts if pair[1].strip()):
        is_json = text.lstrip().startswith("{") if is_json is None else is_json
        yield Row(index, number, *(_parse(text) if is_json else ({"prompt": text}, None)))


def _parse(text: str) -> tuple[Record, str | None]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        if text.strip() in ("[", "{"):
            return {}, "a row must be on one line; `jq -c '.[]'` turns a JSON array into JSON Lines"
        return {}, f"the line is not JSON: {error}"
    if not isinstance(fields, dict):
        return {}, 'the line must be an object, like {"prompt": "..."}'
    if (fields.get("prompt") is None) == (fields.get("messages") is None):
        return fields, 'the row needs either "prompt" or "messages"'
    return fields, None
