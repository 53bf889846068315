"""The routes."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from citric_rs import LLM
from citric_rs.server.bodies import ChatBody, TextBody
from citric_rs.server.completions import Completions
from citric_rs.server.embeddings import Embeddings
from citric_rs.server.errors import Refusal
from citric_rs.server.exchange import Exchange
from citric_rs.server.guards import Gate
from citric_rs.server.messages.count import TokenCount
from citric_rs.server.messages.turn import MessagesTurn
from citric_rs.server.metrics import Metrics
from citric_rs.server.page.response import page_response
from citric_rs.server.request_log import RequestLog
from citric_rs.server.responses.turn import ResponsesTurn
from citric_rs.server.service import Service
from citric_rs.server.settings import Settings


def create_app(llm: LLM, settings: Settings) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.settings = settings
    service = Service(llm, settings, Metrics(llm))
    card = {
        "id": settings.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "citric-rs",
        "max_model_len": llm.info.context,
    }

    app.add_middleware(Gate, settings=settings)
    if settings.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.origins, allow_methods=["*"], allow_headers=["*"]
        )
    app.add_middleware(RequestLog)

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        refusal = Refusal.of(error)
        if error.status_code == 405 or "route" not in request.scope:
            refusal = Refusal(error.status_code, f"no such route; there are {_routes_of(app)}")
        return refusal.response(request.scope["path"])

    @app.post("/v1/chat/completions")
    async def chat() -> Response:
        return Exchange(service, Completions(service, ChatBody))

    @app.post("/v1/completions")
    async def complete() -> Response:
        return Exchange(service, Completions(service, TextBody))

    @app.post("/v1/responses")
    async def responses() -> Response:
        return Exchange(service, ResponsesTurn(service))

    @app.post("/v1/messages")
    async def messages() -> Response:
        return Exchange(service, MessagesTurn(service))

    @app.post("/v1/messages/count_tokens")
    async def count_tokens() -> Response:
        return Exchange(service, TokenCount(service))

    @app.post("/v1/embeddings")
    async def embeddings() -> Response:
        return Exchange(service, Embeddings(service))

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        if name != settings.model_name:
            raise HTTPException(404, f"the only model here is {settings.model_name}")
        return card

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/")
    async def chat_page() -> Response:
        return page_response()

    return app


def _routes_of(app: FastAPI) -> str:
    routes = (it for it in app.routes if isinstance(it, APIRoute) and it.include_in_schema)
    return ", ".join(f"{method} {it.path_format}" for it in routes for method in it.methods or ())
