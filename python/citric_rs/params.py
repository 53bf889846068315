"""The parameters of a request. Names and types are checked here, ranges by the engine."""

import operator
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from citric_rs.errors import RequestError

Schema = Mapping[str, Any]

MOST_STOPS = 1024
MOST_STOP_CHARACTERS = 4096
MOST_TOOLS = 1024


@dataclass(frozen=True)
class Params:
    max_tokens: int | None = 128
    """None allows as many as fit."""
    temperature: float = 0.7
    top_k: int = 40
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    speculate: int | Literal["auto"] = "auto"
    json_schema: Schema | None = None
    regex: str | None = None
    tools: Sequence[Schema] | None = None
    tool_choice: str | None = None
    parallel_tool_calls: bool = True
    template_args: Mapping[str, Any] | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Checks a caller's keyword arguments."""
        values = {}
        for name, value in _with_allowed_tools(given).items():
            if name not in _CONVERTERS:
                known = ", ".join(field.name for field in fields(cls))
                raise RequestError(f"unknown parameter {_shown(name)}; the parameters are {known}")
            if value is not None or getattr(cls, name) not in (None, ()):
                values[name] = _CONVERTERS[name](name, value)
        params = cls(**values)
        if params.regex is not None and (params.json_schema is not None or params.tools):
            raise RequestError("regex goes with neither json_schema nor tools; give only one")
        if params.tool_choice not in (None, "auto", "none") and not params.callable_tools:
            raise RequestError(
                f"tool_choice is {_shown(params.tool_choice)}, but tools has no such tool"
            )
        return params

    @property
    def callable_tools(self) -> Sequence[Schema]:
        """Those that `tool_choice` leaves."""
        if self.tool_choice in (None, "auto", "required"):
            return self.tools or ()
        named = [it for it in self.tools or () if it["function"]["name"] == self.tool_choice]
        return () if self.tool_choice == "none" else named


def _shown(value: Any) -> str:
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
        raise RequestError(f"{name} must be an integer, not {_shown(value)}")
    if operator.index(value).bit_length() > 100:  # The engine could not even receive it.
        raise RequestError(f"{name} is far out of range")
    return operator.index(value)


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise RequestError(f"{name} must be a number, not {_shown(value)}")
    return float(integer(name, value) if isinstance(value, int) else value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise RequestError(f"{name} must be True or False, not {_shown(value)}")
    return value


def _biases(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise RequestError(f"{name} must map token ids to numbers, not be {_shown(value)}")
    return {
        integer(f"a key of {name}", token): _number(f"{name}[{token}]", bias)
        for token, bias in value.items()
    }


def _strings(name: str, value: Any) -> tuple[str, ...]:
    several = isinstance(value, Iterable) and not isinstance(value, str)
    strings = tuple(value) if several else (value,)
    if not all(isinstance(string, str) and string for string in strings):
        raise RequestError(
            f"{name} must be a non-empty string or a list of them, not {_shown(value)}"
        )
    if len(strings) > MOST_STOPS or max(map(len, strings), default=0) > MOST_STOP_CHARACTERS:
        raise RequestError(
            f"{name} is past its limit of {MOST_STOPS} strings of {MOST_STOP_CHARACTERS} characters"
        )
    return strings


def _draft_length(name: str, value: Any) -> int | str:
    return "auto" if value == "auto" else integer(f'{name}, unless it is "auto",', value)


def _variables(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise RequestError(f"{name} must map names to values, not be {_shown(value)}")
    return dict(value)


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise RequestError(f"{name} must be a string, not {_shown(value)}")
    return value


def _schema(name: str, value: Any) -> Schema:
    schema = value.model_json_schema() if hasattr(value, "model_json_schema") else value
    if not isinstance(schema, Mapping):
        raise RequestError(f"{name} must be a dict or a Pydantic model, not {_shown(value)}")
    return schema


def _tools(name: str, value: Any) -> list[Schema]:
    """In OpenAI's shape, which templates expect. A bare function is wrapped."""
    if not isinstance(value, list | tuple):
        raise RequestError(f"{name} must be a list, not {_shown(value)}")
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
            raise RequestError(f"{name} has {_shown(function['name'])} twice; rename one")
        function = {key: item for key, item in function.items() if item is not None}
        if "parameters" in function:
            function["parameters"] = _schema(
                f"the parameters of {name}[{index}]", function["parameters"]
            )
        tools[function["name"]] = {"type": "function", "function": function}
    return list(tools.values())


def _tool_choice(name: str, value: Any) -> str:
    match value:
        case str(choice) | {"function": {"name": str(choice)}}:
            return choice
    raise RequestError(
        f'{name} must be "auto", "none", "required" or a tool\'s name, not {_shown(value)}'
    )


def _with_allowed_tools(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """OpenAI's `allowed_tools` choice is a plain choice among fewer tools."""
    match given.get("tool_choice"):
        case {"type": "allowed_tools", **choice}:
            allowed = choice.get("allowed_tools", choice)
        case _:
            return given
    if not isinstance(allowed, Mapping) or allowed.get("mode") not in ("auto", "required"):
        raise RequestError('allowed_tools needs a mode of "auto" or "required", and its tools')
    tools = {it["function"]["name"]: it for it in _tools("tools", given.get("tools") or [])}
    names = {it["function"]["name"] for it in _tools("allowed_tools", allowed.get("tools"))}
    if unknown := names - tools.keys():
        raise RequestError(f"allowed_tools has {_shown(min(unknown))}, but tools has no such tool")
    kept = [tool for name, tool in tools.items() if name in names]
    return {**given, "tools": kept, "tool_choice": allowed["mode"]}


_CONVERTERS: dict[str, Any] = {
    "max_tokens": lambda name, value: None if value is None else integer(name, value),
    "temperature": _number,
    "top_k": integer,
    "top_p": _number,
    "min_p": _number,
    "repetition_penalty": _number,
    "presence_penalty": _number,
    "frequency_penalty": _number,
    "logit_bias": _biases,
    "seed": integer,
    "stop": _strings,
    "ignore_eos": flag,
    "logprobs": integer,
    "speculate": _draft_length,
    "json_schema": _schema,
    "regex": _text,
    "tools": _tools,
    "tool_choice": _tool_choice,
    "parallel_tool_calls": flag,
    "template_args": _variables,
}
