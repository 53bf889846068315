"""Wakes asyncio tasks when their requests have news: no thread, and one descriptor a loop."""

import asyncio
import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from citric_rs import _core


class _Switchboard:
    def __init__(self) -> None:
        self.doorbell = _core.Doorbell()
        self.events: dict[int, asyncio.Event] = {}
        self.keys = itertools.count()

    def answer(self) -> None:
        for key in self.doorbell.wait(0):
            if event := self.events.get(key):
                event.set()


# A loop has an entry only while one of its tasks watches a request.
_switchboards: dict[asyncio.AbstractEventLoop, _Switchboard] = {}


@contextmanager
def watch(request: _core.Request) -> Iterator[asyncio.Event]:
    """An event of the running loop that is set whenever `request.wait` has something new."""
    loop = asyncio.get_running_loop()
    board = _switchboards.get(loop)
    if board is None:
        board = _switchboards[loop] = _Switchboard()
        loop.add_reader(board.doorbell.fileno(), board.answer)
    key = next(board.keys)
    board.events[key] = asyncio.Event()
    try:
        request.notify(board.doorbell, key)
        yield board.events[key]
    finally:
        del board.events[key]
        if not board.events:
            del _switchboards[loop]
            loop.remove_reader(board.doorbell.fileno())
