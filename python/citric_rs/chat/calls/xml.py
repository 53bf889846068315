"""Qwen3.5's calls: `<tool_call><function=f><parameter=city>Oslo</parameter></function>...`."""

import re
from collections.abc import Mapping
from typing import Any

from citric_rs.chat.calls.form import CallForm
from citric_rs.chat.calls.lark import NOTES, Lark, literal
from citric_rs.chat.calls.reader import Call, read_value, sendable
from citric_rs.errors import RequestError
from citric_rs.support.converters import Schema

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>\s*")
_PARAMETER = re.compile(
    r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|</function>|\Z)", re.DOTALL
)
_OBJECT_KEYS = NOTES | {"type", "properties", "required", "additionalProperties", "strict"}
_OBJECT_KEYS |= {"$schema", "$defs", "definitions"}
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


class Xml(CallForm):
    """Strings stand bare and other values as JSON, so only the schema tells `2` from `"2"`."""

    family = "Qwen3.5"
    opener, closer, separator = "<tool_call>", "</tool_call>", "\n"

    def is_taught_by(self, template: str) -> bool:
        return all(part in template for part in (self.opener, "<function=", "<parameter="))

    def read(self, text: str, tools: Mapping[str, Schema]) -> list[Call]:
        try:
            return _read(text, tools)
        except (ValueError, RecursionError):
            return super().read(text, tools)

    def rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        properties, required = parameters.get("properties", {}), parameters.get("required", [])
        if unknown := [key for key in parameters if key not in _OBJECT_KEYS]:
            raise RequestError(
                f"this model names a call's arguments one by one, so {unknown[0]} cannot be "
                f"enforced at the top of the parameters of {name}; list them under properties"
            )
        if not isinstance(properties, Mapping) or not _is_words(required):
            raise RequestError(
                f"in the parameters of {name}, properties must be an object, and required a list "
                "of names"
            )
        parts = [lark.marker(self.opener), literal(f"\n{_tag('function', name)}\n")]
        needed = dict.fromkeys(required, True)
        for key in {**properties, **needed}:
            head = literal(f"{_tag('parameter', key)}\n")
            value = _value(lark, properties.get(key, {}), parameters)
            parts.append(lark.rule(f'{head} {value} "\\n"') + ("" if key in needed else "?"))
        return " ".join([*parts, literal("</function>\n"), lark.marker(self.closer)])


def _tag(kind: str, name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[^>\n]+", name):
        raise RequestError(f"this model cannot write a {kind} named {name!r}; rename it")
    return f"<{kind}={name}>"


def _value(lark: Lark, schema: Any, root: Schema) -> str:
    """The grammar of a value and its closing tag. Strings with a pattern or a length are quoted."""
    alternatives, end = _alternatives(schema, root), literal("\n</parameter>")
    if any(map(_is_any_text, alternatives)) and all(map(_is_bare, alternatives)):
        return lark.rule(r"/(.|\n)*<\/parameter>/", lazy=True)
    if alternatives and all(map(_is_bare, alternatives)):
        words = (word for it in alternatives for word in _words(it) or ["null"])
        return f"({' | '.join(map(literal, words))}) {end}"
    is_object = isinstance(schema, Mapping)
    return f"{lark.json_within(schema if is_object else {'allOf': [schema]}, root)} {end}"


def _read(text: str, tools: Mapping[str, Schema]) -> list[Call]:
    calls, at, text = [], 0, text.rstrip()
    while at < len(text):
        if not (function := _FUNCTION.match(text, at)):
            raise ValueError("not a call")
        name, arguments, at = function[1].strip(), {}, function.end()
        root = tools.get(name, {})
        properties = root.get("properties")
        while parameter := _PARAMETER.match(text, at):
            key, at = parameter[1].strip(), parameter.end()
            schema = properties.get(key) if isinstance(properties, Mapping) else None
            arguments[key] = _typed(parameter[2], _alternatives(schema, root))
        # Without its closing tag, a call could have been cut off between two parameters.
        if not text.startswith("</function>", at):
            raise ValueError("the call has no end")
        at += len("</function>")
        calls.append(sendable((name, arguments)))
    return calls


def _typed(text: str, alternatives: list[Schema]) -> Any:
    """The value that the schema lets `text` stand for, or else the text."""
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
    return list(words or []) if is_plain and _is_words(words) else []


def _is_words(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(word, str) for word in value)
