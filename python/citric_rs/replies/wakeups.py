"""Wakes asyncio tasks when their requests have news, with one descriptor for each loop."""

import asyncio
import itertools
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from citric_rs import _core

_PATIENCE_SECONDS = 0.1


class _Switchboard:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.doorbell = _core.Doorbell()
        self.events: dict[int, asyncio.Event] = {}
        self.keys = itertools.count()
        self._loop, self._closed, self._polled = loop, False, True
        try:
            loop.add_reader(self.doorbell.fileno(), lambda: self._wake(self.doorbell.wait(0)))
        except (AttributeError, NotImplementedError):  # Windows cannot poll a pipe.
            self._polled = False
            threading.Thread(target=self._relay, name="citric-wakeups", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        if self._polled:
            self._loop.remove_reader(self.doorbell.fileno())

    def _relay(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            while not self._closed:
                self._loop.call_soon_threadsafe(self._wake, self.doorbell.wait(_PATIENCE_SECONDS))

    def _wake(self, keys: Iterable[int]) -> None:
        for key in keys:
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
        board = _switchboards[loop] = _Switchboard(loop)
    key = next(board.keys)
    board.events[key] = asyncio.Event()
    try:
        request.notify(board.doorbell, key)
        yield board.events[key]
    finally:
        del board.events[key]
        if not board.events:
            del _switchboards[loop]
            board.close()
