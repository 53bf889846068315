"""A prompt with places for a row's fields."""

import json
import re
from dataclasses import replace
from typing import Any

from citric_rs.errors import RequestError
from citric_rs.jobs.rows import Row, folded, is_null

# A name does not begin with a quote, so JSON in a template needs no escapes.
_NAME = r"""[^\S\n]*+[^{}"'\s][^{}\n]*"""
_PLACE = re.compile(rf"\{{(?P<literal>\{{{_NAME}\}})\}}|\{{(?P<name>{_NAME})\}}")


class Template:
    """`{name}` stands for a field, and `{{name}}` for the text `{name}`."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.names = list(dict.fromkeys(it["name"] for it in _PLACE.finditer(text) if it["name"]))
        if not self.names:
            raise RequestError(
                "--template names no column, so all prompts would be the same; "
                "name one in single braces, as in 'Summarise: {review}'"
            )

    def fill(self, row: Row) -> Row:
        """A field's text goes in as it is, even if it has braces."""
        if row.problem is not None:
            return row
        by_folded = {folded(key): key for key in row.fields}
        keys = {it: it if it in row.fields else by_folded.get(folded(it)) for it in self.names}
        texts = {}
        for name, key in keys.items():
            if key is None:
                return replace(row, problem=f'the row has no field "{name}" for --template')
            texts[name] = _as_text(row.fields[key])
        if not "".join(texts.values()).strip():
            return replace(row, problem=f"the row has nothing in {' or '.join(self.names)}")
        prompt = _PLACE.sub(lambda place: place["literal"] or texts[place["name"]], self._text)
        return replace(row, prompt=prompt, quoted=frozenset(filter(None, keys.values())))


def _as_text(value: Any) -> str:
    if is_null(value):
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
