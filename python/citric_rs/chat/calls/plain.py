"""For templates that teach no form: a whole reply of `{"name": "f", "arguments": {...}}`."""

from collections.abc import Sequence
from typing import Any

from citric_rs.chat.calls.form import CallForm
from citric_rs.chat.calls.lark import Lark, literal
from citric_rs.support.converters import Schema


class Plain(CallForm):
    """`chat.plain_tools` teaches it, in the text of the messages."""

    VARIABLE = "plain_tools"
    """Holds the tools among a template's variables, until they are written into the messages."""
    family = "plain JSON"
    separator = "\n"

    def is_taught_by(self, template: str) -> bool:
        return False

    def variables(self, tools: Sequence[Schema]) -> dict[str, Any]:
        return {self.VARIABLE: tools}

    def rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        head = literal(f'{{"name": {literal(name)}, "arguments": ')
        return f'{head} {lark.json(parameters)} "}}"'
