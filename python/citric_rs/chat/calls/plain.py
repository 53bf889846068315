"""For templates that teach no form: a whole reply of `{"name": "f", "arguments": {...}}`."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from citric_rs.chat.calls.form import CallForm
from citric_rs.chat.calls.lark import Lark, literal
from citric_rs.chat.calls.reader import Call, read_calls
from citric_rs.support.converters import Schema

# A string, a number or a constant, and the comma after it.
_VALUE = re.compile(r"""\s*("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[\w.+-]+)\s*(?:,|(?=\)))""")


class Plain(CallForm):
    """`chat.plain_tools` teaches it, in the text of the messages."""

    VARIABLE = "plain_tools"
    """Holds the tools among a template's variables, until they are written into the messages."""
    family = "plain JSON"

    def is_taught_by(self, template: str) -> bool:
        return False

    def variables(self, tools: Sequence[Schema]) -> dict[str, Any]:
        return {self.VARIABLE: tools}

    def unmarked_starts(self, tools: Collection[str]) -> list[str]:
        return [*super().unmarked_starts(tools), "<tool_call>", *(f"{name}(" for name in tools)]

    def read(self, text: str, tools: Mapping[str, Schema]) -> list[Call]:
        return super().read(text, tools) or _read_by_position(text, tools)

    def rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        head = literal(f'{{"name": {literal(name)}, "arguments": ')
        return f'{head} {lark.json(parameters)} "}}"'


def _read_by_position(text: str, tools: Mapping[str, Schema]) -> list[Call]:
    """`f("Oslo", days=2)`. The model has seen a signature, so the order is beyond doubt."""
    name, _, rest = text.strip().partition("(")
    properties = tools.get(name, {}).get("properties")
    if not isinstance(properties, Mapping):
        return []
    named = []
    for key in properties:
        if not (value := _VALUE.match(rest)):
            break
        named.append(f"{key}={value[1]}")
        rest = rest[value.end() :]
    match read_calls(f"{name}({','.join(named)}) {name}({rest}", tools):
        case [(_, by_position), (_, by_name)] if not by_position.keys() & by_name.keys():
            return [(name, by_position | by_name)]
    return []
