"""Token ids to text, a token at a time."""

import codecs
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from citric_rs.tokenizer import Tokenizer


class Detokenizer:
    """Gives out whole characters only. A character that is never finished becomes one U+FFFD."""

    def __init__(
        self,
        tokenizer: "Tokenizer",
        *,
        after: Iterable[int] = (),
        skip_control: bool = True,
        markers: Collection[int] = (),
        verbatim: bool = False,
    ) -> None:
        """`after` is the text that these tokens continue, so that the first keeps its space.

        With `verbatim` it does so in any case. `markers` are control tokens that are not skipped.
        """
        self._tokenizer = tokenizer
        self._skip_control = skip_control
        self._markers = markers
        self._at_start = not verbatim and all(map(tokenizer.is_control, after))
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token_id: int) -> str:
        if (
            self._skip_control
            and self._tokenizer.is_control(token_id)
            and token_id not in self._markers
        ):
            return ""
        if self._at_start:
            self._at_start = False
            return self._utf8.decode(self._tokenizer.first_piece(token_id))
        return self._utf8.decode(self._tokenizer.piece(token_id))

    def finish(self) -> str:
        return self._utf8.decode(b"", final=True)


class StopStrings:
    """Cuts a growing text before the first stop string, holding back what may yet become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        self._held = ""
        self.found = False

    def push(self, text: str) -> str:
        """Takes more text, and gives what is now sure to come before any stop string."""
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.found = True
            return text[: min(starts)]
        for start in range(max(len(text) - self._longest + 1, 0), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                self._held = text[start:]
                return text[:start]
        return text

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held
