"""Writes grammars in `llguidance`'s dialect of Lark."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from citric_rs.support.converters import Schema
from citric_rs.text.constraints import check_grammar_length, schema_source

if TYPE_CHECKING:
    from citric_rs.text.tokenizer import Tokenizer

NOTES = frozenset(("description", "title", "default", "examples"))
"""The keywords of a schema that constrain nothing."""

MOST_LISTED = 200
"""For `listed`, whose result grows as the square of the optional rules."""


class Lark:
    """A grammar that is being written."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._rules: list[str] = []
        self._written = self._read = 0

    def rule(self, body: str, *, lazy: bool = False) -> str:
        """A `lazy` rule is one pattern, which ends at its first match."""
        self._written += len(body)
        check_grammar_length(self._written)
        self._rules.append(f"rule_{len(self._rules)}{'[lazy]' if lazy else ''}: {body}")
        return f"rule_{len(self._rules) - 1}"

    def json(self, schema: Schema) -> str:
        source = schema_source(schema)
        self._read += len(repr(schema))
        check_grammar_length(self._read)
        return self.rule(f"%json {source}")

    def json_within(self, schema: Any, root: Schema) -> str:
        """For a part of `root`, which may refer to its definitions, or be a bare boolean."""
        if not isinstance(schema, Mapping):
            schema = {"allOf": [schema]}
        needed = ("$defs", "definitions") if "$ref" in repr(schema) else ()
        return self.json({key: root[key] for key in needed if key in root} | dict(schema))

    def marker(self, text: str) -> str:
        """A control token, or else plain text."""
        token = self.tokenizer.control_id(text)
        return literal(text) if token is None else f"<[{token}]>"

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def listed(rules: Mapping[str, bool], comma: str) -> str:
    """The rules in order with commas between, each left out at will unless it is required."""
    later = [f"({literal(comma)} {rule}){'' if needed else '?'}" for rule, needed in rules.items()]
    starts = []
    for index, (rule, required) in enumerate(rules.items()):
        starts.append(" ".join([rule, *later[index + 1 :]]))
        if required:
            return f"({' | '.join(starts)})"
    return f"({' | '.join(starts)})?" if starts else ""
