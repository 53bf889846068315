"""Sorts a chat reply's text, as it grows, into thinking, answer and calls to tools."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import islice

from citric_rs.chat.calls.form import CallForm
from citric_rs.chat.calls.reader import Call
from citric_rs.chat.format import Thinking
from citric_rs.support.converters import Schema

# Bounds the work on a reply that is one unreadable call after another.
_MOST_CLOSERS_TRIED = 8


@dataclass
class Parsed:
    """What some more text has added to the reply."""

    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)


class ReplyParser:
    """Text that may yet turn out to be a marker, or white space beside one, is held back.

    A call that cannot be read stays in the answer as it was written.
    """

    def __init__(
        self,
        thinking: Thinking | None,
        is_thinking: bool,
        form: CallForm | None,
        tools: Mapping[str, Schema],
    ) -> None:
        """`is_thinking` says that the prompt has opened the thinking already."""
        self._thinking, self._form, self._tools = thinking, form, tools
        self._unmarked_starts = form.unmarked_starts(tools) if form else []
        self._held = ""
        self._searched = 0
        """How much of an open call is known to hold no closer that ends it."""
        self._skips_space = is_thinking
        self._ended = False
        self._parsed = Parsed()
        self._state: Callable[[], bool] = self._think if is_thinking else self._start

    def push(self, text: str, *, last: bool = False) -> Parsed:
        self._held += text
        self._ended, self._parsed = last, Parsed()
        while self._state():
            pass
        return self._parsed

    # Each state takes what it can of the held text, and says whether it has moved to another state.

    def _start(self) -> bool:
        start = self._held.lstrip()
        if self._thinking and start.startswith(self._thinking.opener):
            return self._pass_marker(self._think, start.removeprefix(self._thinking.opener))
        if self._thinking and self._thinking.opener.startswith(start) and not self._ended:
            return False
        self._state = self._begin_answer
        return True

    def _think(self) -> bool:
        assert self._thinking is not None
        reasoning, rest = self._until(self._thinking.closer)
        self._parsed.reasoning += reasoning
        return rest is not None and self._pass_marker(self._begin_answer, rest)

    def _begin_answer(self) -> bool:
        start = "".join(self._held.split())
        if any(start.startswith(it) for it in self._unmarked_starts):
            self._state = self._unmarked_calls
        elif self._ended or not any(it.startswith(start) for it in self._unmarked_starts):
            self._state = self._answer
        else:
            return False
        return True

    def _answer(self) -> bool:
        text, rest = self._until(self._form.opener if self._form else None)
        self._parsed.text += text
        if rest is not None:
            self._state, self._searched = self._call, 0
        return rest is not None

    def _call(self) -> bool:
        """The held text is white space, the opener, and what has come since."""
        assert self._form and self._form.opener and self._form.closer
        body, closer = self._held.lstrip().removeprefix(self._form.opener), self._form.closer
        # An argument may spell the closer, so each one is tried.
        for end in islice(re.finditer(re.escape(closer), body), _MOST_CLOSERS_TRIED):
            is_new = end.end() > self._searched
            if is_new and (calls := self._form.read(body[: end.start()], self._tools)):
                self._parsed.calls += calls
                return self._pass_marker(self._answer, body[end.end() :])
        self._searched = len(body)
        if not self._ended:
            return False
        if calls := self._form.read(body, self._tools):
            self._parsed.calls += calls
            return self._pass_marker(self._answer, "")
        # The calls after one that cannot be read still count.
        unread, closed, self._held = self._held.partition(closer)
        self._parsed.text += unread + closed
        self._state, self._skips_space = self._answer, False
        return True

    def _unmarked_calls(self) -> bool:
        """Without an opener, only a whole reply that names the tools on offer is taken as calls."""
        assert self._form
        if not self._ended:
            return False
        calls = self._form.read(self._held, self._tools)
        if calls and all(name in self._tools for name, _ in calls):
            self._parsed.calls += calls
            self._held = ""
        self._state = self._answer
        return True

    def _pass_marker(self, state: Callable[[], bool], held: str) -> bool:
        self._state, self._held, self._skips_space = state, held, True
        return True

    def _until(self, marker: str | None) -> tuple[str, str | None]:
        """Takes the text that surely precedes `marker`. Also gives what follows, if it has come."""
        held = self._held.lstrip() if self._skips_space else self._held
        end, rest = len(held), None
        if marker and (start := held.find(marker)) >= 0:
            end, rest = len(held[:start].rstrip()), held[start + len(marker) :]
        elif marker and not self._ended:
            starts = range(max(len(held) - len(marker), 0), len(held) + 1)
            end = len(held[: next(i for i in starts if marker.startswith(held[i:]))].rstrip())
        self._held = held[end:]
        self._skips_space &= end == 0
        return held[:end], rest
