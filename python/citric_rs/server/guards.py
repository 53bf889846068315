"""Who may ask."""

import hmac
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from citric_rs.server.errors import Refusal
from citric_rs.server.settings import Settings

_OPEN_PATHS = ("/", "/health")


class Gate:
    """Middleware that checks the origin, the host and the key."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = (
            self._check(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        )
        await (refusal.response(scope["path"]) if refusal else self._app)(scope, receive, send)

    def _check(self, path: str, headers: Headers) -> Refusal | None:
        settings, host, origin = self._settings, headers.get("host", ""), headers.get("origin")
        # A browser sends a plain POST without asking first, so withholding the answer is too late.
        if (
            origin
            and origin.partition("://")[2] != host
            and not {origin, "*"} & {*settings.origins}
        ):
            return Refusal(403, f"pages from {origin} may not call this server; see --allow-origin")
        if settings.api_key is None:
            if settings.local_only and host and not _is_local(host):
                return Refusal(403, f"the host {host} is not local; behind a proxy, set --api-key")
            return None
        if path in _OPEN_PATHS or _has_key(headers, settings.api_key):
            return None
        return Refusal(
            401,
            "the API key is missing or wrong; send it as a bearer token, or in x-api-key",
            code="invalid_api_key",
        )


def _has_key(headers: Headers, key: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return any(
        it and hmac.compare_digest(it.strip().encode("latin-1"), key.encode()) for it in given
    )


def _is_local(host: str) -> bool:
    """Any page can point a name of its own at this machine, and so become its origin."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name.rpartition(".")[2] == "localhost" or bool(ip_address(name))
    except ValueError:
        return False
