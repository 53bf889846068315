"""Reads the calls to tools that a model has written.

Small models miss their own notation, or borrow another family's. So one reader takes every
notation, with each slip that leaves the meaning beyond doubt. It never guesses at a value.
"""

import json
import re
from collections.abc import Collection
from typing import Any

from citric_rs.support.json_values import MOST_DEPTH, is_deeper

Call = tuple[str, dict[str, Any]]
"""A tool's name and its arguments."""

# A call that we return must be accepted back, where a chat puts this many levels around it.
_MOST_ARGUMENT_DEPTH = MOST_DEPTH - 6

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "params", "input")

# The pieces that JSON spells otherwise. JSON's own strings are matched so as to be passed over.
_PIECE = re.compile(
    r"""
    <\|"\|>(?P<unescaped>.*?)<\|"\|>                                # Gemma 4's string
    | (?P<quoted>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')
    | (?<=[(,])\s*(?P<keyword>[\w.-]+)\s*=                          # Python's keyword argument
    | (?<=[{,])\s*(?P<key>[^\s{}\[\],:="'<][^{}\[\],:="<]*)(?=:)    # A key without quotes
    | \b(?:True|False|None)\b | [()] | ,(?=\s*[}\])])
    """,
    re.DOTALL | re.VERBOSE,
)
_IN_JSON = {"True": "true", "False": "false", "None": "null", "(": "{", ")": "}", ",": ""}
_QUOTE_IN_JSON = {"\\'": "'", '"': '\\"'}

# What may stand around calls: separators, a list's brackets, a brace too many, fences and tags.
_FILLER = re.compile(
    r"(?:[\s;,\[\]}]|```(?:json)?|</?(?:tool_call|tools|function_call)>|</function>"
    r"|<\|tool_call>|<tool_call\|>|<\|python_tag\|>)*"
)
# A name that stands before its arguments, not in one object with them.
_NAME = re.compile(r"(?:call:(?P<gemma>[^{]+)|<function=(?P<llama>[^>]+)>|(?P<bare>[\w.-]+))\s*")

# Line breaks and tabs may stand in a string as they are.
_DECODER = json.JSONDecoder(strict=False)


def read_calls(text: str, tools: Collection[str]) -> list[Call]:
    """The calls that `text` consists of, and none if any of it is something else."""
    calls = []
    try:
        rest = _without_filler(_PIECE.sub(_as_json, text))
        while rest:
            call, rest = _first_call(rest, tools)
            calls.append(sendable(call))
            rest = _without_filler(rest)
    except (ValueError, RecursionError):
        return []
    return calls


def read_named_call(name: str, arguments: str) -> list[Call]:
    """As `read_calls`, where markers have set the name apart from the text of the arguments."""
    try:
        return [sendable((name, _arguments(read_value(arguments))))] if name else []
    except (ValueError, RecursionError):
        return []


def sendable(call: Call) -> Call:
    """Raises `ValueError` for NaN, a lone surrogate, or nesting that no client could send back."""
    json.dumps(call, ensure_ascii=False, allow_nan=False).encode()
    if is_deeper(call[1], _MOST_ARGUMENT_DEPTH):
        raise ValueError("the arguments nest too deeply")
    return call


def read_value(text: str) -> Any:
    """One value in JSON or in Python's spelling. Anything else raises `ValueError`."""
    return _DECODER.decode(_PIECE.sub(_as_json, text))


def _as_json(piece: re.Match[str]) -> str:
    match piece.lastgroup:
        case "unescaped":
            return json.dumps(piece["unescaped"])
        case "quoted":
            inside = re.sub(r'\\.|"', lambda it: _QUOTE_IN_JSON.get(it[0], it[0]), piece[0][1:-1])
            return f'"{inside}"'
        case "keyword":
            return f'"{piece["keyword"]}":'
        case "key":
            return json.dumps(piece["key"].strip())
    return _IN_JSON[piece[0]]


def _without_filler(text: str) -> str:
    filler = _FILLER.match(text)
    return text[filler.end() :] if filler else text


def _first_call(text: str, tools: Collection[str]) -> tuple[Call, str]:
    """Also gives the text that follows it."""
    if head := _NAME.match(text):
        if head["bare"] is not None and head["bare"] not in tools:
            raise ValueError("a word that is no tool's name")
        arguments, rest = _first_object(text[head.end() :])
        return ((head["gemma"] or head["llama"] or head["bare"]).strip(), arguments), rest
    # With whole, flat arguments, a missing brace can only be the last one.
    if text.count("{") == 2 and text.rstrip().endswith("}"):
        text += "}"
    value, rest = _first_object(text)
    return _call(value), rest


def _first_object(text: str) -> tuple[dict[str, Any], str]:
    # Some of Qwen's templates show the model a call in doubled braces.
    value, end = _DECODER.raw_decode(text, int(text.startswith("{{")))
    if not isinstance(value, dict):
        raise ValueError("not an object")
    return value, text[end:]


def _call(value: dict[str, Any]) -> Call:
    match value:
        # With a description, this would be the tool's definition, repeated.
        case {"function": dict(function)} if "name" not in value and "description" not in function:
            return _call(function)
        case {"name": str(name), **rest} | {"function": str(name), **rest}:
            if given := [rest[key] for key in _ARGUMENT_KEYS if key in rest]:
                return name, _arguments(next(filter(None, given), given[0]))
            if not rest or rest == {"type": "function"}:
                return name, {}
    raise ValueError("not a call")


def _arguments(value: Any) -> dict[str, Any]:
    if value in (None, "", []):
        return {}
    if isinstance(value, str):
        value = read_value(value)
    if not isinstance(value, dict):
        raise ValueError("the arguments have no names")
    return value
