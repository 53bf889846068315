"""Rows in JSON: one on each line, or all in an array."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from citric_rs.errors import RequestError
from citric_rs.jobs.rows import Record, Row, encoding_problem
from citric_rs.support import json_values


def begins_array(first_lines: Sequence[str]) -> bool:
    """Neither `[INST] Hello` does, nor a whole array on a line that others follow."""
    filled = [line for line in first_lines if line.strip()]
    if not re.match(r'\s*\[\s*["{\]]', "".join(filled[:2])):
        return False
    return len(filled) == 1 or _parsed(filled[0])[1] is not None


def of_lines(lines: Iterable[tuple[int, str]]) -> Iterator[Row]:
    """`lines` are those that are not blank, with their numbers."""
    for index, (number, text) in enumerate(lines):
        value, problem = _parsed(text)
        fields, problem = ({}, problem) if problem else _checked(value)
        yield Row(index, number, fields, encoding_problem(text) or problem)


def of_array(name: str, lines: Iterable[str]) -> Iterator[Row]:
    """An item may also be a string, which is a prompt."""
    try:
        items = json.loads("".join(lines))
    except RequestError:
        raise
    except (ValueError, RecursionError) as error:
        raise RequestError(
            f"{name} begins a JSON array, but is not valid JSON: {error}. Mend it; or, if each "
            "line is a prompt, add --format text"
        ) from error
    for index, item in enumerate(items):
        fields, problem = _checked({"prompt": item} if isinstance(item, str) else item)
        text = json.dumps(fields, ensure_ascii=False)
        yield Row(index, index + 1, fields, encoding_problem(text) or problem)


def _parsed(line: str) -> tuple[Any, str | None]:
    try:
        return json.loads(line), None
    except (ValueError, RecursionError) as error:
        if line.strip() in ("[", "{"):
            return None, "a row must be on one line, unless the whole file is a JSON array"
        return None, f"the line is not JSON: {error}"


def _checked(value: Any) -> tuple[Record, str | None]:
    if not isinstance(value, dict):
        return {}, 'a row must be an object, like {"prompt": "..."}'
    if json_values.is_deeper(value, json_values.MOST_DEPTH):
        return {}, f"the row is nested more than {json_values.MOST_DEPTH} deep"
    return value, None
