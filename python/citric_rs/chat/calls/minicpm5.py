"""MiniCPM5's calls: `<function name="f"><param name="city">Oslo</param></function>`."""

import re
from collections.abc import Mapping

from citric_rs.chat.calls import bare_values
from citric_rs.chat.calls.form import CallForm
from citric_rs.chat.calls.lark import Lark, literal
from citric_rs.chat.calls.parameters import check_name, one_by_one
from citric_rs.chat.calls.reader import Call, sendable
from citric_rs.support.converters import Schema

_NAME = re.compile(r'[^"\n]+')
_FUNCTION = re.compile(r'"([^"\n]+)">\s*')
_PARAMETER = re.compile(
    r"""
    <param\ name="(?P<key>[^"\n]+)">
    (?: <!\[CDATA\[(?P<wrapped>.*?)\]\]> | (?!<!\[CDATA\[)(?P<bare>.*?) )
    </param>\s*(?=<param\ name=|\Z)
    """,
    re.DOTALL | re.VERBOSE,
)


class MiniCpm5(CallForm):
    """A string that holds a `<` is wrapped in `<![CDATA[...]]>`."""

    FUNCTION, PARAMETER, PARAMETER_END = inner_markers = ("<function", "<param", "</param>")
    family = "MiniCPM5"
    opener, closer, separator = "<function name=", "</function>", "\n"
    needs_closer = True

    def is_taught_by(self, template: str) -> bool:
        return self.opener in template and "<param name=" in template

    def read(self, text: str, tools: Mapping[str, Schema]) -> list[Call]:
        try:
            return [_read(text, tools)]
        except (ValueError, RecursionError):
            return super().read(text, tools)

    def rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        check_name("function", name, _NAME)
        parts = [_tag(lark, self.FUNCTION, name)]
        for key, schema, is_required in one_by_one(name, parameters, _NAME):
            head, end = _tag(lark, self.PARAMETER, key), lark.marker(self.PARAMETER_END)
            value = bare_values.rule(lark, schema, parameters) or _any_text(lark)
            parts.append(lark.rule(f"{head} {value} {end}") + ("" if is_required else "?"))
        return " ".join([*parts, lark.marker(self.closer)])


def _tag(lark: Lark, marker: str, name: str) -> str:
    rest = f' name="{name}">'
    return f"{lark.marker(marker)} {literal(rest)}"


def _any_text(lark: Lark) -> str:
    wrapped = lark.rule(r"/<!\[CDATA\[(.|\n)*\]\]>/", lazy=True)
    return f"(/[^<]+/ | {wrapped})?"


def _read(text: str, tools: Mapping[str, Schema]) -> Call:
    """`text` starts at the quoted name, and ends before `</function>`."""
    if not (function := _FUNCTION.match(text)):
        raise ValueError("not a call")
    name, arguments, at = function[1], {}, function.end()
    while parameter := _PARAMETER.match(text, at):
        key, at = parameter["key"], parameter.end()
        value = parameter["wrapped"] or parameter["bare"] or ""
        arguments[key] = bare_values.read(value, key, tools.get(name, {}))
    if at < len(text):
        raise ValueError("not a parameter")
    return sendable((name, arguments))
