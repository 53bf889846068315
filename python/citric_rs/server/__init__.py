"""A server for OpenAI's and Anthropic's clients. Needs the `server` extra."""

from citric_rs.support import extras

with extras.needing("server"):
    from citric_rs.server.app import create_app
    from citric_rs.server.running import listen, run
    from citric_rs.server.settings import Settings

__all__ = ["Settings", "create_app", "listen", "run"]
