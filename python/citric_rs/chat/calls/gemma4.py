"""Gemma 4's calls: `<|tool_call>call:f{city:<|"|>Oslo<|"|>}<tool_call|>`."""

import re
from collections.abc import Mapping
from typing import Any

from citric_rs.chat.calls.form import CallForm
from citric_rs.chat.calls.lark import MOST_LISTED, NOTES, Lark, listed, literal
from citric_rs.support.converters import Schema


class Gemma4(CallForm):
    """Like JSON, but keys are bare and strings stand unescaped between control tokens."""

    QUOTE = '<|"|>'
    family = "Gemma 4"
    opener, closer, separator = "<|tool_call>", "<tool_call|>", ""
    inner_markers, end_markers = (QUOTE,), ("<|tool_response>",)

    def is_taught_by(self, template: str) -> bool:
        return self.opener in template

    def rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        arguments = self._value(lark, parameters, parameters)
        opener, closer = lark.marker(self.opener), lark.marker(self.closer)
        return f"{opener} {literal(f'call:{name}')} {arguments} {closer}"

    def _value(self, lark: Lark, schema: Any, root: Schema) -> str:
        """Plain schemas get the model's own notation. JSON serves for all the others."""
        if not isinstance(schema, Mapping) or lark.tokenizer.control_id(self.QUOTE) is None:
            return lark.json_within(schema, root)
        quote, keys = lark.marker(self.QUOTE), schema.keys() - NOTES - {"type"}
        match schema:
            case {"type": "string"} if not keys:
                return lark.rule(rf"{quote} /(.|\n)+/? {quote}")
            case {"type": "string", "enum": [*words]} if (
                keys == {"enum"} and words and all(isinstance(word, str) and word for word in words)
            ):
                return lark.rule(f"{quote} ({' | '.join(map(literal, words))}) {quote}")
            case {"type": "array", "items": items} if keys == {"items"}:
                item = self._value(lark, items, root)
                return lark.rule(f'"[" ({item} ("," {item})*)? "]"')
            case {"type": "object", "properties": {**properties}} if (
                keys <= {"properties", "required", "additionalProperties", "$defs"}
                and len(properties) <= MOST_LISTED
                and isinstance(required := schema.get("required", []), list)
                and all(isinstance(key, str) and key in properties for key in required)
                and all(re.fullmatch(r"[\w-]+", str(key)) for key in properties)
            ):
                pairs = {
                    lark.rule(f"{literal(f'{key}:')} {self._value(lark, value, root)}"): key
                    in required
                    for key, value in sorted(properties.items(), key=lambda item: str(item[0]))
                }
                return lark.rule(f'"{{" {listed(pairs, ",")} "}}"')
        return lark.json_within(schema, root)
