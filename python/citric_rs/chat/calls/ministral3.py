"""Ministral 3's calls: `[TOOL_CALLS]f[ARGS]{"city": "Oslo"}`."""

from collections.abc import Mapping

from citric_rs.chat.calls.form import CallForm
from citric_rs.chat.calls.lark import Lark, literal
from citric_rs.chat.calls.reader import Call, read_named_call
from citric_rs.support.converters import Schema


class Ministral3(CallForm):
    ARGUMENTS = "[ARGS]"
    family = "Ministral 3"
    opener, separator, inner_markers = "[TOOL_CALLS]", "", (ARGUMENTS,)

    def is_taught_by(self, template: str) -> bool:
        # Mistral Small 3.2 has an id between the name and the arguments.
        is_other = "[CALL_ID]" in template
        return self.opener in template and self.ARGUMENTS in template and not is_other

    def read(self, text: str, tools: Mapping[str, Schema]) -> list[Call]:
        name, _, arguments = text.partition(self.ARGUMENTS)
        return read_named_call(name.strip(), arguments) or super().read(text, tools)

    def rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        opener, between = lark.marker(self.opener), lark.marker(self.ARGUMENTS)
        return f"{opener} {literal(name)} {between} {lark.json(parameters)}"
