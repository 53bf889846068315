"""Drops the connections whose clients stall."""

import asyncio

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

_CHECKS_PER_DEADLINE = 10


def protocol_for(stall_seconds: float) -> type[H11Protocol]:
    class Protocol(_WatchedProtocol):
        _interval = stall_seconds / _CHECKS_PER_DEADLINE

    return Protocol


class _WatchedProtocol(H11Protocol):
    """uvicorn waits for ever for a request to arrive, and for a response to be read."""

    _interval: float
    _awaited: object = None
    _stalled_checks = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    def _check(self) -> None:
        awaited = self._awaited_of_client()
        is_stalled = awaited is not None and awaited == self._awaited
        self._awaited, self._stalled_checks = awaited, self._stalled_checks + 1 if is_stalled else 0
        self._next_check = self.loop.call_later(self._interval, self._check)
        if self._stalled_checks >= _CHECKS_PER_DEADLINE:
            # Closing would wait until all that was written is read.
            self.transport.abort()

    def _awaited_of_client(self) -> object:
        """Something that changes when the client does its part. None while it is our turn."""
        if unsent := self.transport.get_write_buffer_size():
            return self.cycle, unsent
        if self.conn.their_state in (h11.IDLE, h11.SEND_BODY):
            return self.cycle, self.conn.their_state
        return None
