"""Sorts a chat reply's text, as it grows, into thinking, answer and calls to tools."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol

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


class Parser(Protocol):
    def push(self, text: str, *, last: bool = False) -> Parsed:
        """Takes the text of one more token."""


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
        control: Collection[str] = (),
    ) -> None:
        """`is_thinking` says that the prompt has opened the thinking already.

        `control` are those markers of the thinking that are control tokens. Out of place, they
        leave no text, like any other control token.
        """
        self._thinking, self._form, self._tools = thinking, form, tools
        self._control = control
        self._unmarked_starts = form.unmarked_starts(tools) if form else []
        self._held = ""
        self._tried = 0
        """How many closers are known not to end the open call."""
        self._skips_space = is_thinking
        self._ended = False
        self._parsed = Parsed()
        self._state: Callable[[], bool] = self._think if is_thinking else self._start

    def push(self, text: str, *, last: bool = False) -> Parsed:
        if text not in self._control or self._is_in_place(text):
            self._held += text
        self._ended, self._parsed = last, Parsed()
        while self._state():
            pass
        return self._parsed

    def _is_in_place(self, marker: str) -> bool:
        assert self._thinking is not None
        state = self._start if marker == self._thinking.opener else self._think
        return self._state == state

    # Each state takes what it can of the held text, and says whether it has moved to another state.

    def _start(self) -> bool:
        start = self._held.lstrip()
        if self._thinking and start.startswith(self._thinking.opening):
            return self._pass_marker(self._think, start.removeprefix(self._thinking.opening))
        if self._thinking and self._thinking.opening.startswith(start) and not self._ended:
            return False
        self._state = self._begin_answer
        return True

    def _think(self) -> bool:
        assert self._thinking is not None
        closer = self._thinking.closer
        call = self._form.opener if self._form and self._thinking.ends_at_call else None
        reasoning, is_over = self._until(closer, call)
        self._parsed.reasoning += reasoning
        rest = self._held.lstrip().removeprefix(closer)
        return is_over and self._pass_marker(self._begin_answer, rest)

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
        text, is_over = self._until(self._form.opener if self._form else None)
        self._parsed.text += text
        if is_over:
            self._state, self._tried = self._call, 0
        return is_over

    def _call(self) -> bool:
        """The held text is white space, the opener, and what has come since."""
        form = self._form
        assert form and form.opener
        body = self._held.lstrip().removeprefix(form.opener)
        ending = re.escape(form.closer) if form.closer else f"(?={re.escape(form.opener)})"
        # An argument may spell the closer, so each one is tried.
        ends = list(islice(re.finditer(ending, body), _MOST_CLOSERS_TRIED))
        for end in ends[self._tried :]:
            if calls := form.read(body[: end.start()], self._tools):
                self._parsed.calls += calls
                return self._pass_marker(self._answer, body[end.end() :])
        self._tried = len(ends)
        if not self._ended:
            return False
        if not form.needs_closer and (calls := form.read(body, self._tools)):
            self._parsed.calls += calls
            return self._pass_marker(self._answer, "")
        # The calls after one that cannot be read still count.
        rest = body[ends[0].end() :] if ends else ""
        self._parsed.text += self._held.removesuffix(rest)
        self._state, self._held, self._skips_space = self._answer, rest, False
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

    def _until(self, *wanted: str | None) -> tuple[str, bool]:
        """Takes the text that surely precedes the first marker, and says whether that has come."""
        held = self._held.lstrip() if self._skips_space else self._held
        markers, end = [it for it in wanted if it], len(held)
        if found := [start for marker in markers if (start := held.find(marker)) >= 0]:
            end = len(held[: min(found)].rstrip())
        elif markers and not self._ended:
            starts = range(max(len(held) - max(map(len, markers)), 0), len(held) + 1)
            start = next(at for at in starts if any(it.startswith(held[at:]) for it in markers))
            end = len(held[:start].rstrip())
        self._held = held[end:]
        self._skips_space &= end == 0
        return held[:end], bool(found)
