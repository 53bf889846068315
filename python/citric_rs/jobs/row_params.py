"""The parameters that a row sets for itself, as tables and their exports spell them."""

import json
import re
from contextlib import suppress
from typing import Any

from citric_rs.jobs.rows import Row, is_null
from citric_rs.params import DECLARED
from citric_rs.support import converters

# A cell for one of these is taken as it stands. The other cells are read as JSON.
_TEXTS = frozenset(
    name
    for name, declared in DECLARED.items()
    if declared.convert in (converters.string, converters.stop_strings, converters.tool_choice)
)
_LONGEST_TOKEN_ID = 20
# No parameter that takes fractions runs into thousands.
_DECIMAL_COMMA = re.compile(r"\s*-?\d,\d+\s*")


def names(row: Row) -> list[str]:
    """The fields of `row` that set a parameter."""
    own = (name for name in row.fields if name in DECLARED and name not in row.quoted)
    return [name for name in own if not _is_gap(name, row.fields[name])]


def read(row: Row) -> dict[str, Any]:
    """What cannot be converted is left as it is, for `Params` to refuse by name."""
    return {name: _value(name, row.fields[name]) for name in names(row)}


def _is_gap(name: str, value: Any) -> bool:
    if isinstance(value, str):
        return name != "regex" and not (value if name in _TEXTS else value.strip())
    return is_null(value)


def _value(name: str, value: Any) -> Any:
    if isinstance(value, str) and name not in _TEXTS:
        if DECLARED[name].convert is converters.number and _DECIMAL_COMMA.fullmatch(value):
            value = value.replace(",", ".")
        is_truth = value.strip().lower() in ("true", "false")
        with suppress(ValueError, RecursionError):
            value = json.loads(value.lower() if is_truth else value)
    # A table with gaps in a column of integers is saved with 3.0 for 3.
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if name == "logit_bias" and isinstance(value, dict):
        return {
            int(key) if key.isdecimal() and len(key) <= _LONGEST_TOKEN_ID else key[:40]: bias
            for key, bias in value.items()
        }
    return None if (name, value) == ("max_tokens", -1) else value
