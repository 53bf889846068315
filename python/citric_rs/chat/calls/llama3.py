"""Llama 3's calls: a whole reply of `{"name": "f", "parameters": {...}}`."""

from citric_rs.chat.calls.form import CallForm
from citric_rs.chat.calls.lark import Lark, literal
from citric_rs.support.converters import Schema


class Llama3(CallForm):
    family = "Llama 3"
    end_markers = ("<|eom_id|>",)

    def is_taught_by(self, template: str) -> bool:
        return '"parameters"' in template and "ipython" in template

    def rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        head = literal(f'{{"name": {literal(name)}, "parameters": ')
        return f'{head} {lark.json(parameters)} "}}"'
