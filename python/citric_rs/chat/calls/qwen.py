"""Qwen's calls: `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`."""

from citric_rs.chat.calls.form import CallForm
from citric_rs.chat.calls.lark import Lark, literal
from citric_rs.support.converters import Schema


class Qwen(CallForm):
    family = "Qwen"
    opener, closer, separator = "<tool_call>", "</tool_call>", "\n"

    def is_taught_by(self, template: str) -> bool:
        return self.opener in template and "<function=" not in template

    def rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        head, tail = literal(f'\n{{"name": {literal(name)}, "arguments": '), literal("}\n")
        opener, closer = lark.marker(self.opener), lark.marker(self.closer)
        return f"{opener} {head} {lark.json(parameters)} {tail} {closer}"
