"""What a reply must match, in the terms of `llguidance`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from citric_rs import _core
from citric_rs.errors import RequestError

if TYPE_CHECKING:
    from citric_rs.text.tokenizer import Tokenizer

# With one way to lay JSON out, no model can get lost in white space, and keys and punctuation are
# forced, which costs no step.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

MOST_GRAMMAR_CHARACTERS = 4 << 20
"""Of the grammar for all the tools of a request, and of the schemas that it is made from."""

# A larger grammar is remembered only until the next, which is enough for a batch or for choices.
_SMALL_WEIGHT = 50_000


@dataclass(frozen=True)
class Compiled:
    grammar: _core.Grammar
    weight: int
    """Of the matcher that each reply gets; see `Cost.weight`."""


class Compiler:
    """Compiles grammars for one model, and remembers the latest."""

    def __init__(self, tokenizer: "Tokenizer", vocab_size: int, ends: Sequence[int]) -> None:
        pieces = [
            None if tokenizer.is_control(id_) else tokenizer.spell(id_) for id_ in range(vocab_size)
        ]
        vocabulary = _core.Vocabulary(pieces, ends)
        self._compile_small = lru_cache(maxsize=32)(vocabulary.compile)
        self._compile_large = lru_cache(maxsize=1)(vocabulary.compile)

    def compile(self, kind: str, source: str) -> Compiled:
        weight = _checked_weight(kind, source)
        remembering = self._compile_small if weight <= _SMALL_WEIGHT else self._compile_large
        try:
            return Compiled(remembering(kind, source), weight)
        except UnicodeEncodeError:
            raise RequestError(
                "the constraint is not valid Unicode: it holds a lone surrogate"
            ) from None


@lru_cache(maxsize=8)
def _checked_weight(kind: str, source: str) -> int:
    from citric_rs.text.constraint_limits import Cost, pattern_cost, schema_cost

    if kind == "regex":
        return pattern_cost(source).weight
    if kind == "json_schema":
        return schema_cost(json.loads(source)).weight
    total = Cost()
    for rule in source.split("\n"):
        body = rule.partition(": ")[2]
        is_schema = body.startswith("%json ")
        cost = schema_cost(json.loads(body[6:])) if is_schema else Cost(len(body) // 8)
        total = Cost(total.size + cost.size, max(total.required, cost.required))
    return total.weight


def check_grammar_length(characters: int) -> None:
    if characters > MOST_GRAMMAR_CHARACTERS:
        raise RequestError(
            f"the constraint is too large: its grammar takes over {MOST_GRAMMAR_CHARACTERS} "
            "characters. Use fewer tools or smaller schemas"
        )


def schema_source(schema: Mapping[str, Any]) -> str:
    from citric_rs.text.schemas import rewrite

    return json.dumps(rewrite(schema) | {"x-guidance": _LAYOUT})
