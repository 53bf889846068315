"""Failures, in OpenAI's shape or Anthropic's."""

import json
import logging
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from citric_rs.errors import CitricError, ContextOverflowError, RequestError

logger = logging.getLogger(__name__)

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "api_error",
}
_ANTHROPIC_ROUTES = "/v1/messages"
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    413: {"Connection": "close"},
    429: {"Retry-After": "1"},
}

# A message may quote what the client sent.
_MESSAGE_CHARACTERS = 2000


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, *, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message[:_MESSAGE_CHARACTERS])
        self.status, self.code, self.param = status, code, param and param[:_MESSAGE_CHARACTERS]

    @classmethod
    def busy(cls, cause: str) -> "Refusal":
        return cls(429, f"{cause}; try again soon", code="rate_limit_exceeded")

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        match error:
            case Refusal():
                return error
            case ValidationError():
                first = error.errors(include_input=False)[0]
                param = str(first["loc"][0]) if first["loc"] else None
                reason = (
                    "this parameter is not supported; leave it out"
                    if first["type"] == "extra_forbidden"
                    else first["msg"]
                )
                return cls(
                    400, f"{'.'.join(map(str, first['loc'])) or 'the body'}: {reason}", param=param
                )
            case HTTPException():
                return cls(error.status_code, error.detail)
            case ContextOverflowError():
                return cls(400, str(error), code="context_length_exceeded")
            case RequestError():
                return cls(400, str(error))
            case CitricError():
                return cls(500, str(error))
        logger.error("a request failed", exc_info=error)
        return cls(500, "the server failed; its log has the cause")

    def for_openai(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def response(self, path: str) -> Response:
        """In the shape of the API that `path` belongs to."""
        body = self.for_anthropic() if path.startswith(_ANTHROPIC_ROUTES) else self.for_openai()
        return Response(
            json.dumps(body), self.status, _HEADERS.get(self.status), "application/json"
        )
