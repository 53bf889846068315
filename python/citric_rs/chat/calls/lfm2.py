"""LFM2's calls, a list in Python: `<|tool_call_start|>[f(city='Oslo'), g()]<|tool_call_end|>`."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from citric_rs.chat.calls.form import CallForm
from citric_rs.chat.calls.lark import MOST_LISTED, NOTES, Lark, listed, literal
from citric_rs.chat.calls.parameters import check_name, one_by_one
from citric_rs.errors import RequestError
from citric_rs.support.converters import Schema

_NAME = re.compile(r"[\w.-]+")

# What Python writes beside JSON's spelling, for a schema that gives nothing but a type.
_IN_PYTHON = {
    "string": r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/""",
    "boolean": '"True" | "False"',
}


class Lfm2(CallForm):
    family = "LFM2"
    opener, closer, separator = "<|tool_call_start|>", "<|tool_call_end|>", ", "

    def is_taught_by(self, template: str) -> bool:
        # The earlier templates list the tools, but never show a call.
        return self.opener in template or "List of tools: " in template

    def rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        check_name("function", name, _NAME)
        each = one_by_one(name, parameters, _NAME)
        if len(each) > MOST_LISTED:
            raise RequestError(
                f"{name} has {len(each)} parameters, and at most {MOST_LISTED} can be enforced "
                "for this model; group them in objects"
            )
        arguments = {
            lark.rule(f"{literal(f'{key}=')} {_value(lark, schema, parameters)}"): is_required
            for key, schema, is_required in each
        }
        return f'{literal(f"{name}(")} {listed(arguments, ", ")} ")"'

    def around_calls(self, lark: Lark, calls: str) -> str:
        return f'{lark.marker(self.opener)} "[" {calls} "]" {lark.marker(self.closer)}'

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """Calls, each a `name` and its `arguments`, as the model would have written them."""
        calls = (f"{it['name']}({_written(it['arguments'])})" for it in functions)
        return f"{self.opener}[{', '.join(calls)}]{self.closer}"


def _value(lark: Lark, schema: Any, root: Schema) -> str:
    as_json = lark.json_within(schema, root)
    match schema:
        case {"type": str(kind), **rest} if kind in _IN_PYTHON and rest.keys() <= NOTES:
            return f"({_IN_PYTHON[kind]} | {as_json})"
    return as_json


def _written(arguments: Any) -> str:
    def spell(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)

    if not isinstance(arguments, Mapping):
        return spell(arguments)
    return ", ".join(f"{key}={spell(value)}" for key, value in arguments.items())
