"""The gateway's routes. Every error, from whatever layer, leaves in OpenAI's shape."""

from __future__ import annotations

import time
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp

from kvferry_gateway import openapi
from kvferry_gateway.access import Gate, Tenants, error_response
from kvferry_gateway.answers import Service
from kvferry_gateway.completions import Endpoint
from kvferry_gateway.errors import ApiError
from kvferry_gateway.replies import ChatReply, CompletionReply
from kvferry_gateway.requests import ChatBody, CompletionBody
from kvferry_gateway.responses import ResponsesBody, ResponsesReply
from kvferry_gateway.tokenizing import TextEndpoint, detokenize, tokenize
from kvferry_gateway.worker import Worker


def create_app(service: Service, tenants: Tenants, any_origin: bool) -> ASGIApp:
    fleet = service.fleet
    created = int(time.time())
    service.metrics.expect(tenants.labels)

    def model_card() -> dict[str, Any]:
        limit = max((worker.announce.max_model_len for worker in fleet.able("decode")), default=None)
        return {
            "id": service.model,
            "object": "model",
            "created": created,
            "owned_by": "kvferry",
            "max_model_len": limit,
        }

    async def models(request: Request) -> Response:
        return _json({"object": "list", "data": [model_card()]})

    async def model(request: Request) -> Response:
        service.check_model(request.path_params["name"])
        return _json(model_card())

    async def specification(request: Request) -> Response:
        return _json(openapi.document(service.model))

    async def health(request: Request) -> Response:
        if not fleet.able("decode"):
            raise ApiError("no decode worker is connected", status=503, code="no_worker")
        return _json({"status": "ok"})

    async def live(request: Request) -> Response:
        return _json({"status": "ok"})

    async def metrics(request: Request) -> Response:
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    async def workers(request: Request) -> Response:
        return _json(
            {
                "model": service.model,
                "tenant": request.scope["tenant"].label,
                "gateway": service.metrics.totals(),
                "held": fleet.held,
                "ever_held": fleet.ever_held,
                "workers": [_describe(worker) for worker in fleet.workers.values()],
            }
        )

    routes: list[BaseRoute] = [
        Route("/v1/chat/completions", Endpoint(service, ChatBody, ChatReply), methods=["POST"]),
        Route("/v1/completions", Endpoint(service, CompletionBody, CompletionReply), methods=["POST"]),
        Route("/v1/responses", Endpoint(service, ResponsesBody, ResponsesReply), methods=["POST"]),
        Route("/tokenize", TextEndpoint(service, tokenize), methods=["POST"]),
        Route("/detokenize", TextEndpoint(service, detokenize), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/openapi.json", specification),
        Route("/health", health),
        Route("/live", live),
        Route("/metrics", metrics),
        Route("/fleet", workers),
    ]
    app = FastAPI(routes=routes, openapi_url=None, redirect_slashes=False)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    return Gate(app, tenants, any_origin=any_origin)


def _describe(worker: Worker) -> dict[str, Any]:
    announce = msgspec.structs.asdict(worker.announce)
    return {
        "id": announce.pop("worker_id"),
        **announce,
        "ranks": len(worker.announce.rank_ports) or 1,
        "host": worker.source.host,
        "port": worker.source.port,
        **msgspec.structs.asdict(worker.status),
        "published_pages": worker.index.published_pages,
    }


def _json(document: object) -> Response:
    return Response(msgspec.json.encode(document), media_type="application/json")


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error_response(error)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        return error_response(ApiError(message, status=error.status_code), dict(error.headers or {}))
    return error_response(ApiError("the gateway failed; its log has the cause", status=500))
