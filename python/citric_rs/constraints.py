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


def schema_source(schema: Mapping[str, Any]) -> str:
    try:
        return json.dumps({**schema, "x-guidance": _LAYOUT}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"a schema must hold only JSON values: {error}") from error
