"""A tool's parameters, for the forms that write a call's arguments one by one."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from citric_rs.chat.calls.lark import NOTES
from citric_rs.errors import RequestError
from citric_rs.support.converters import Schema

_OBJECT_KEYS = NOTES | {"type", "properties", "required", "additionalProperties", "strict"}
_OBJECT_KEYS |= {"$schema", "$defs", "definitions"}


class Parameter(NamedTuple):
    key: str
    schema: Any
    is_required: bool


def one_by_one(tool: str, parameters: Schema, writable: re.Pattern[str]) -> list[Parameter]:
    """In the schema's order. Refuses what cannot be enforced so, and keys not `writable`."""
    properties, required = parameters.get("properties", {}), parameters.get("required", [])
    if unknown := [key for key in parameters if key not in _OBJECT_KEYS]:
        raise RequestError(
            f"this model names a call's arguments one by one, so {unknown[0]} cannot be "
            f"enforced at the top of the parameters of {tool}; list them under properties"
        )
    if not isinstance(properties, Mapping) or not is_words(required):
        raise RequestError(
            f"in the parameters of {tool}, properties must be an object, and required a list "
            "of names"
        )
    needed = dict.fromkeys(required)
    keys = {**properties, **needed}
    for key in keys:
        check_name("parameter", key, writable)
    return [Parameter(key, properties.get(key, {}), key in needed) for key in keys]


def check_name(kind: str, name: Any, writable: re.Pattern[str]) -> None:
    if not isinstance(name, str) or not writable.fullmatch(name):
        raise RequestError(f"this model cannot write a {kind} named {name!r}; rename it")


def is_words(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(word, str) for word in value)
