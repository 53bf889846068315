"""Arguments between tags, where strings stand bare and other values as JSON.

Only the schema tells `2` from `"2"`.
"""

from collections.abc import Mapping
from typing import Any

from citric_rs.chat.calls.lark import NOTES, Lark, literal
from citric_rs.chat.calls.parameters import is_words
from citric_rs.chat.calls.reader import read_value
from citric_rs.support.converters import Schema

_TYPE_NAMES: dict[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}

# Bounds the work on a schema whose alternatives refer to each other.
_MOST_ALTERNATIVES = 64


def rule(lark: Lark, schema: Any, root: Schema) -> str | None:
    """The grammar of a value, or None if any text will do.

    A string with a pattern or a length is quoted.
    """
    alternatives = _alternatives(schema, root)
    if not alternatives or not all(map(_is_bare, alternatives)):
        return lark.json_within(schema, root)
    if any(map(_is_any_text, alternatives)):
        return None
    words = (word for it in alternatives for word in _words(it) or ["null"])
    return f"({' | '.join(map(literal, words))})"


def read(text: str, key: str, parameters: Schema) -> Any:
    """The value that the parameter `key` lets `text` stand for, or else the text."""
    properties = parameters.get("properties")
    schema = properties.get(key) if isinstance(properties, Mapping) else None
    alternatives = _alternatives(schema, parameters)
    if any(text in _words(it) for it in alternatives):
        return text
    try:
        value = read_value(text)
    except ValueError:
        return text
    if isinstance(value, str) and all(map(_is_bare, alternatives)):
        return text
    names = _TYPE_NAMES[type(value)]
    if isinstance(value, float) and value.is_integer():
        names = _TYPE_NAMES[int]
    fits = (not _words(it) and it.get("type") in (None, *names) for it in alternatives)
    return value if any(fits) else text


def _alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The schemas of which a value fits one, each of at most one type. `{}` allows anything."""
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(_MOST_ALTERNATIVES):
        if not waiting:
            return found
        part = waiting.pop()
        if isinstance(part, Mapping):
            part = {key: value for key, value in part.items() if key not in NOTES}
        match part:
            case {"anyOf": [*parts], **rest} | {"oneOf": [*parts], **rest} if not rest:
                waiting += parts
            case {"allOf": [only], **rest} if not rest:
                waiting.append(only)
            case {"$ref": str(path), **rest} if not rest:
                waiting.append(_definition(path, root))
            case {"type": [*kinds], **rest}:
                waiting += [{**rest, "type": kind} for kind in kinds]
            case _:
                found.append(part if isinstance(part, Mapping) else {})
    return [{}]


def _definition(path: str, root: Schema) -> Any:
    match path.split("/"):
        case ["#", place, name] if isinstance(definitions := root.get(place), Mapping):
            return definitions.get(name)
    return None


def _is_any_text(schema: Schema) -> bool:
    return schema == {"type": "string"}


def _is_bare(schema: Schema) -> bool:
    """Whether its values can be enforced without quotes."""
    return _is_any_text(schema) or schema == {"type": "null"} or bool(_words(schema))


def _words(schema: Schema) -> list[str]:
    """The strings that it allows, if it does no more than list them."""
    words = [schema["const"]] if "const" in schema else schema.get("enum")
    is_plain = len(schema.keys() - {"type"}) == 1 and schema.get("type", "string") == "string"
    return list(words or []) if is_plain and is_words(words) else []
