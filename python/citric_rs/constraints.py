"""What a reply must match, in the terms of `llguidance`."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from citric_rs import _core
from citric_rs.errors import RequestError

if TYPE_CHECKING:
    from citric_rs.tokenizer import Tokenizer

# With one way to lay JSON out, no model can get lost in white space, and keys and punctuation are
# forced, which costs no step.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# llguidance's formats let through 29 February of any year, the year 0 and a 60th second, which
# validators refuse. These patterns narrow them.
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = rf"({_YEAR}-((0[13-9]|1\d)-\d\d|02-([01]\d|2[0-8]))|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_TIME = r"\d\d:\d\d:[0-5]"
_CALENDAR = {"date": f"^{_DATE}", "time": f"^{_TIME}", "date-time": f"^{_DATE}[tT]{_TIME}"}


class Compiler:
    """Compiles grammars for one model, and remembers the latest."""

    def __init__(self, tokenizer: "Tokenizer", vocab_size: int, ends: Sequence[int]) -> None:
        pieces = [
            None if tokenizer.is_control(id_) else tokenizer.spell(id_) for id_ in range(vocab_size)
        ]
        self._compile = lru_cache(maxsize=32)(_core.Vocabulary(pieces, ends).compile)

    def compile(self, kind: str, source: str) -> _core.Grammar:
        try:
            return self._compile(kind, source)
        except UnicodeEncodeError:
            raise RequestError(
                "the constraint is not valid Unicode: it holds a lone surrogate"
            ) from None


def _with_real_dates(schema: Any) -> Any:
    if isinstance(schema, list | tuple):
        return [_with_real_dates(part) for part in schema]
    if not isinstance(schema, Mapping):
        return schema
    narrowed = dict(schema)
    for key, value in schema.items():
        match key, value:
            case "properties" | "patternProperties" | "$defs" | "definitions", Mapping():
                narrowed[key] = {name: _with_real_dates(part) for name, part in value.items()}
            case "format", str() if value in _CALENDAR:
                narrowed.setdefault("pattern", _CALENDAR[value])
            case _ if key not in ("const", "enum"):
                narrowed[key] = _with_real_dates(value)
    return narrowed


def schema_source(schema: Mapping[str, Any]) -> str:
    try:
        return json.dumps({**_with_real_dates(schema), "x-guidance": _LAYOUT}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"a schema must hold only JSON values: {error}") from error
