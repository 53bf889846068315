"""The socket and the process."""

import signal
import socket

import uvicorn
from fastapi import FastAPI

from citric_rs.errors import CitricError
from citric_rs.server.connections import protocol_for


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        raise CitricError(
            f"cannot listen on {host}, port {port}: {error}. Choose another --host or --port"
        ) from error
    # Connections inherit this. Without it, a token can wait 40 ms for the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run(app: FastAPI, listener: socket.socket, drain_seconds: int) -> None:
    """Serves until SIGTERM or Ctrl-C, then lets the replies that are under way finish."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        http=protocol_for(app.state.settings.stall_seconds),
        ws="none",
        lifespan="off",
        timeout_graceful_shutdown=drain_seconds,
    )
    server = uvicorn.Server(config)
    # Once drained, uvicorn raises the signal again, which would kill us with a failing status.
    signal.signal(signal.SIGTERM, server.handle_exit)
    server.run([listener])
