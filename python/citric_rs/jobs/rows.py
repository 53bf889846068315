"""A row of a job's input, and the record that answers it."""

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

Record = dict[str, Any]

# What a job adds to a row. The first is in every record that is no failure.
REPLY_FIELDS = ("text", "finish_reason", "error", "reasoning", "tool_calls", "token_logprobs")
CHOICE_FIELDS = ("choice", "probabilities", "error")

# Bytes that are not UTF-8 are read as these surrogates, so that their place can be named.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Row:
    index: int
    """Among the rows, so blank lines do not count."""
    line: int
    """Where it begins. In a JSON array, its number among the items."""
    fields: Record
    problem: str | None = None
    cell: str | None = None
    """A spreadsheet's line as it was saved, with any quotes."""
    prompt: str | None = None
    """From a table or a template. Otherwise the fields hold a prompt or messages."""
    quoted: frozenset[str] = frozenset()
    """The fields that went into `prompt`. They set no parameter, whatever their names."""
    results: tuple[str, ...] = REPLY_FIELDS
    """A field with one of these names is kept as `input_NAME`."""

    def passed_through(self) -> Record:
        record = {key: value for key, value in self.fields.items() if key not in self.results}
        for key in self.results:
            if key in self.fields:
                _keep_aside(record, key, self.fields[key])
        return record

    def failure(self, message: str) -> Record:
        return with_line_aside(self.passed_through()) | {"line": self.line, "error": message}


def with_line_aside(record: Record) -> Record:
    """Frees the name `line` for a failure's."""
    record = dict(record)
    if "line" in record:
        _keep_aside(record, "line", record.pop("line"))
    return record


def _keep_aside(record: Record, key: str, value: Any) -> None:
    key = f"input_{key}"
    while key in record:
        key = f"input_{key}"
    record[key] = value


def encoding_problem(text: str) -> str | None:
    if not _STRAY_BYTE.search(text):
        return None
    return "the text is not UTF-8; save the file as UTF-8, or add a flag like --encoding cp1252"


def is_null(value: Any) -> bool:
    """NaN is what a data frame writes for an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


@lru_cache
def folded(name: str) -> str:
    """One spelling for `Max tokens`, ` max-tokens ` and `max_tokens`."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())
