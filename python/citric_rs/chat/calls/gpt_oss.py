"""gpt-oss's calls: `<|channel|>commentary to=functions.f <|constrain|>json<|message|>{...}`."""

import json
import re
from typing import Any

from citric_rs.chat.calls.form import CallForm
from citric_rs.chat.calls.lark import Lark, literal
from citric_rs.chat.calls.parameters import check_name
from citric_rs.chat.channels import CHANNEL, CONSTRAIN, MESSAGE, TOOL_PREFIX
from citric_rs.support.converters import Schema

_NAME = re.compile(r"[^\s<]+")


class GptOss(CallForm):
    """A call is the last message of its reply. `ChannelParser` reads it."""

    family = "gpt-oss"
    end_markers = ("<|call|>",)

    def is_taught_by(self, template: str) -> bool:
        # A dialect of other models has the arguments in XML.
        is_other = f"{CONSTRAIN}xml" in template
        return all(part in template for part in (CHANNEL, MESSAGE, TOOL_PREFIX)) and not is_other

    def shown(self, tool: Schema) -> Schema:
        """The template fails without a description, and on some defaults."""
        function = {"description": "", **tool["function"]}
        match function:
            case {"parameters": {"properties": {**properties}} as parameters}:
                printable = {key: _with_printable_default(it) for key, it in properties.items()}
                function["parameters"] = {**parameters, "properties": printable}
        return {**tool, "function": function}

    def rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        check_name("function", name, _NAME)
        channel, constrain, message = map(lark.marker, (CHANNEL, CONSTRAIN, MESSAGE))
        address = literal(f"commentary to={TOOL_PREFIX}{name} ")
        return f'{channel} {address} {constrain} "json" {message} {lark.json(parameters)}'

    def around_answer(self, lark: Lark, answer: str) -> str:
        return f'{lark.marker(CHANNEL)} "final" {lark.marker(MESSAGE)} {answer}'


def _with_printable_default(schema: Any) -> Any:
    """Among listed alternatives, the template takes the default to be a string."""
    match schema:
        case {"default": default} if schema.keys() & {"enum", "oneOf"}:
            return (
                schema if isinstance(default, str) else {**schema, "default": json.dumps(default)}
            )
    return schema
