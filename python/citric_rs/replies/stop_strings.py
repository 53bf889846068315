"""Ends a reply at a stop string."""

import bisect
from collections.abc import Sequence
from typing import TYPE_CHECKING

from citric_rs.text.prefixes import is_start_of_any

if TYPE_CHECKING:
    from citric_rs.text.tokenizer import Tokenizer


class StopStrings:
    """Cuts a growing text before the first stop string, holding back what may yet become one.

    A character costs two binary searches, however many stop strings there are.
    """

    def __init__(self, stops: Sequence[str], tokenizer: "Tokenizer | None" = None) -> None:
        """With `tokenizer`, the spelling of a control token in a stop string matches that token.

        Such a token then stands between its neighbours for all the stop strings.
        """
        self._marks: dict[int, str] = {}
        marked = [tokenizer.replace_control(it, self._mark) for it in stops] if tokenizer else []
        self._given = dict(zip(marked, stops, strict=False)) | {it: it for it in stops}
        self._stops = sorted(self._given)
        # Read backwards, and without those that end in another. Then the last one that sorts before
        # a reversed text is the only one that the text can end in.
        self._endings: list[str] = []
        for ending in sorted(stop[::-1] for stop in self._stops):
            if not (self._endings and ending.startswith(self._endings[-1])):
                self._endings.append(ending)
        self._held = ""
        self.found = False
        self.match: str | None = None
        """The stop string that was found, as it was given."""

    def push(self, text: str) -> str:
        """Takes more text, and gives what is now sure to come before any stop string."""
        if not self._stops:
            return text
        if self.found:
            return ""
        new, text = len(text), self._held + text
        backwards = text[::-1]
        self.found = any(self._is_ending(backwards[skipped:]) for skipped in range(new))
        if self.found:
            end, stop = min((at, it) for it in self._stops if (at := text.find(it)) >= 0)
            self.match = self._given[stop]
        else:
            starts = (at for at in range(len(text)) if is_start_of_any(text[at:], self._stops))
            end = next(starts, len(text))
        self._held = "" if self.found else text[end:]
        return self._unmarked(text[:end])

    def push_control(self, token_id: int) -> str:
        """As `push`, for a token that gave no text."""
        return self.push(self._marks[token_id]) if token_id in self._marks else ""

    def finish(self) -> str:
        held, self._held = self._held, ""
        return self._unmarked(held)

    def _is_ending(self, backwards: str) -> bool:
        before = bisect.bisect(self._endings, backwards) - 1
        return before >= 0 and backwards.startswith(self._endings[before])

    def _mark(self, token_id: int) -> str:
        """What stands for a control token: two surrogates, which no decoded text holds."""
        high, low = divmod(token_id, 1024)
        return self._marks.setdefault(token_id, chr(0xD800 + high % 1024) + chr(0xDC00 + low))

    def _unmarked(self, text: str) -> str:
        return text.encode(errors="ignore").decode() if self._marks else text
