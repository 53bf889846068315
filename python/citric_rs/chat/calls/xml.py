"""Qwen3.5's calls: `<tool_call><function=f><parameter=city>Oslo</parameter></function>...`."""

import re
from collections.abc import Mapping

from citric_rs.chat.calls import bare_values
from citric_rs.chat.calls.form import CallForm
from citric_rs.chat.calls.lark import Lark, literal
from citric_rs.chat.calls.parameters import check_name, one_by_one
from citric_rs.chat.calls.reader import Call, sendable
from citric_rs.support.converters import Schema

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>\s*")
_PARAMETER = re.compile(
    r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|</function>|\Z)", re.DOTALL
)
_NAME = re.compile(r"[^>\n]+")


class Xml(CallForm):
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
        check_name("function", name, _NAME)
        parts = [lark.marker(self.opener), literal(f"\n<function={name}>\n")]
        for key, schema, is_required in one_by_one(name, parameters, _NAME):
            head, end = literal(f"<parameter={key}>\n"), literal("\n</parameter>")
            if value := bare_values.rule(lark, schema, parameters):
                closed = f"{value} {end}"
            else:
                closed = lark.rule(r"/(.|\n)*<\/parameter>/", lazy=True)
            parts.append(lark.rule(f'{head} {closed} "\\n"') + ("" if is_required else "?"))
        return " ".join([*parts, literal("</function>\n"), lark.marker(self.closer)])


class Lfm3(Xml):
    """Has an empty line between two calls."""

    family, separator = "LFM3", "\n\n"

    def is_taught_by(self, template: str) -> bool:
        return super().is_taught_by(template) and "<additional_tools>" in template


def _read(text: str, tools: Mapping[str, Schema]) -> list[Call]:
    calls, at, text = [], 0, text.rstrip()
    while at < len(text):
        if not (function := _FUNCTION.match(text, at)):
            raise ValueError("not a call")
        name, arguments, at = function[1].strip(), {}, function.end()
        while parameter := _PARAMETER.match(text, at):
            key, at = parameter[1].strip(), parameter.end()
            arguments[key] = bare_values.read(parameter[2], key, tools.get(name, {}))
        # Without its closing tag, a call could have been cut off between two parameters.
        if not text.startswith("</function>", at):
            raise ValueError("the call has no end")
        at += len("</function>")
        calls.append(sendable((name, arguments)))
    return calls
