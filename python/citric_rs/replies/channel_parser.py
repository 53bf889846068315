"""Sorts the messages of a gpt-oss reply, as it grows, into thinking, answer and calls to tools."""

import re
from collections.abc import Collection

from citric_rs.chat.calls.reader import read_named_call
from citric_rs.chat.channels import CHANNEL, CONSTRAIN, END, MARKERS, MESSAGE, START, TOOL_PREFIX
from citric_rs.replies.parser import Parsed

_MARKER = re.compile(f"({'|'.join(map(re.escape, MARKERS))})")
_CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")
_RECIPIENT = re.compile(r"to=([^\s<]+)")


class ChannelParser:
    """The channel `analysis` is thinking, and any other is the answer.

    A marker counts only if one token brings all of it, so a reply can quote one. A call that cannot
    be read goes to its channel, without its header.
    """

    def __init__(self, prompt_end: str, tools: Collection[str]) -> None:
        self._tools = tools
        self._header: str | None = ""
        """Of the message in progress, until its body starts."""
        self._is_thinking = False
        self._tool: str | None = None
        self._arguments = ""
        self._gap = ""
        """What sets the body apart from earlier text in the same field, until it has some."""
        self._has_thought = self._has_answered = False
        self._parsed = Parsed()
        if prompt_end.endswith(MESSAGE):
            self._start_body(prompt_end.rpartition(START)[2])

    def push(self, text: str, *, last: bool = False) -> Parsed:
        self._parsed = Parsed()
        for piece in filter(None, _MARKER.split(text)):
            if piece in (START, END):
                self._end_message(piece)
            elif self._header is None:
                self._extend_body(piece)
            else:
                self._extend_header(self._header, piece)
        if last:
            self._end_message(END)
        return self._parsed

    def _extend_header(self, header: str, piece: str) -> None:
        self._header = header + piece
        start = self._header.lstrip()
        if piece == MESSAGE:
            self._start_body(header)
        elif not (start.startswith((*MARKERS, "to=")) or "to=".startswith(start)):
            # The model has answered without a header.
            self._start_body("")
            self._write(start)

    def _start_body(self, header: str) -> None:
        # Of two channels the last holds: gpt-oss-20b may put a stray `commentary` first.
        self._is_thinking = _CHANNEL_NAME.findall(header)[-1:] == ["analysis"]
        self._header, self._tool = None, self._addressed_tool(header)
        self._gap = "\n\n" * (self._has_thought if self._is_thinking else self._has_answered)

    def _addressed_tool(self, header: str) -> str | None:
        for recipient in _RECIPIENT.findall(header) if self._tools else ():
            if recipient.startswith(TOOL_PREFIX) or recipient in self._tools:
                return str(recipient).removeprefix(TOOL_PREFIX)
        return None

    def _extend_body(self, piece: str) -> None:
        if piece == CHANNEL:
            self._end_message(CHANNEL)
        elif piece in (CONSTRAIN, MESSAGE):
            pass
        elif self._tool is None:
            self._write(piece)
        else:
            self._arguments += piece

    def _end_message(self, marker: str) -> None:
        """Any `marker` but `END` is also the start of the next header."""
        if self._tool is not None:
            if calls := read_named_call(self._tool, self._arguments):
                self._parsed.calls += calls
            elif self._arguments:
                self._write(self._arguments)
        self._header, self._tool, self._arguments = "" if marker == END else marker, None, ""

    def _write(self, text: str) -> None:
        text, self._gap = self._gap + text, ""
        if self._is_thinking:
            self._parsed.reasoning += text
            self._has_thought = True
        else:
            self._parsed.text += text
            self._has_answered = True
