"""Checks on the types of a caller's arguments.

A converter takes an argument's name and value. It returns the value in the one form that the rest
of the package reads, or raises a `RequestError` that names the argument.
"""

import operator
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from citric_rs.errors import RequestError

Converter = Callable[[str, Any], Any]
Schema = Mapping[str, Any]

MOST_STOPS = 1024
MOST_STOP_CHARACTERS = 4096
MOST_TOOLS = 1024


def shown(value: Any) -> str:
    """For a message, which stays short however large the value is."""
    brief = reprlib.Repr()
    brief.maxlevel, brief.maxstring = 2, 80
    try:
        return brief.repr(value)
    except ValueError:  # Python will not print an integer of thousands of digits.
        return "a huge number"


def integer(name: str, value: Any) -> int:
    """Accepts Python's and NumPy's integers, but no bool and no float."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise RequestError(f"{name} must be an integer, not {shown(value)}")
    if operator.index(value).bit_length() > 100:  # The engine could not even receive it.
        raise RequestError(f"{name} is far out of range")
    return operator.index(value)


def optional_integer(name: str, value: Any) -> int | None:
    return None if value is None else integer(name, value)


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise RequestError(f"{name} must be a number, not {shown(value)}")
    return float(integer(name, value) if isinstance(value, int) else value)


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise RequestError(f"{name} must be True or False, not {shown(value)}")
    return value


def biases(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise RequestError(f"{name} must map token ids to numbers, not be {shown(value)}")
    return {
        integer(f"a key of {name}", token): number(f"{name}[{token}]", bias)
        for token, bias in value.items()
    }


def stop_strings(name: str, value: Any) -> tuple[str, ...]:
    several = isinstance(value, Iterable) and not isinstance(value, str)
    items = tuple(value) if several else (value,)
    if not all(isinstance(item, str) and item for item in items):
        raise RequestError(
            f"{name} must be a non-empty string or a list of them, not {shown(value)}"
        )
    if len(items) > MOST_STOPS or max(map(len, items), default=0) > MOST_STOP_CHARACTERS:
        raise RequestError(
            f"{name} is past its limit of {MOST_STOPS} strings of {MOST_STOP_CHARACTERS} characters"
        )
    return items


def draft_length(name: str, value: Any) -> int | str:
    return "auto" if value == "auto" else integer(f'{name}, unless it is "auto",', value)


def variables(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise RequestError(f"{name} must map names to values, not be {shown(value)}")
    return dict(value)


def string(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise RequestError(f"{name} must be a string, not {shown(value)}")
    return value


def json_schema(name: str, value: Any) -> Schema:
    schema = value.model_json_schema() if hasattr(value, "model_json_schema") else value
    if not isinstance(schema, Mapping):
        raise RequestError(f"{name} must be a dict or a Pydantic model, not {shown(value)}")
    return schema


def tool_list(name: str, value: Any) -> list[Schema]:
    """In OpenAI's shape, which templates expect. A bare function is wrapped."""
    if not isinstance(value, list | tuple):
        raise RequestError(f"{name} must be a list, not {shown(value)}")
    if len(value) > MOST_TOOLS:
        raise RequestError(f"{name} has {len(value)} tools, and the limit is {MOST_TOOLS}")
    tools: dict[str, Schema] = {}
    for index, tool in enumerate(value):
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if (
            not isinstance(function, Mapping)
            or not isinstance(function.get("name"), str)
            or not function["name"]
        ):
            raise RequestError(
                f"{name}[{index}] must be a function with a 'name', and 'parameters' as a schema"
            )
        if function["name"] in tools:
            raise RequestError(f"{name} has {shown(function['name'])} twice; rename one")
        function = {key: item for key, item in function.items() if item is not None}
        if "parameters" in function:
            function["parameters"] = json_schema(
                f"the parameters of {name}[{index}]", function["parameters"]
            )
        tools[function["name"]] = {"type": "function", "function": function}
    return list(tools.values())


def tool_choice(name: str, value: Any) -> str:
    match value:
        case str(choice) | {"function": {"name": str(choice)}}:
            return choice
    raise RequestError(
        f'{name} must be "auto", "none", "required" or a tool\'s name, not {shown(value)}'
    )


def with_allowed_tools(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """OpenAI's `allowed_tools` choice is a plain choice among fewer tools."""
    match given.get("tool_choice"):
        case {"type": "allowed_tools", **choice}:
            allowed = choice.get("allowed_tools", choice)
        case _:
            return given
    if not isinstance(allowed, Mapping) or allowed.get("mode") not in ("auto", "required"):
        raise RequestError('allowed_tools needs a mode of "auto" or "required", and its tools')
    tools = {it["function"]["name"]: it for it in tool_list("tools", given.get("tools") or [])}
    names = {it["function"]["name"] for it in tool_list("allowed_tools", allowed.get("tools"))}
    if unknown := names - tools.keys():
        raise RequestError(f"allowed_tools has {shown(min(unknown))}, but tools has no such tool")
    kept = [tool for name, tool in tools.items() if name in names]
    return {**given, "tools": kept, "tool_choice": allowed["mode"]}
