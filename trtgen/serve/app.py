"""The routes."""

import secrets
import time
from collections.abc import Sequence

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from trtgen.serve.errors import ApiError, check_model
from trtgen.serve.fields import Json
from trtgen.serve.handler import RequestHandler
from trtgen.serve.requests import ChatRequest, CompletionRequest
from trtgen.serve.responses import ChatResponse, CompletionResponse
from trtgen.serve.responses_api.output import ResponsesOutput
from trtgen.serve.responses_api.request import ResponsesRequest
from trtgen.serve.service import Service
from trtgen.serve.sharing import bearer_token
from trtgen.serve.tokens import DetokenizeRequest, TokenizeRequest


def create_app(service: Service, api_key: str | None, origins: Sequence[str]) -> FastAPI:
    """Web pages of the `origins` may call it."""
    app = FastAPI(openapi_url=None)
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
        )
    model = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "trtgen",
        # OpenAI's API has no field for it, and clients look for either of these.
        **dict.fromkeys(("max_model_len", "context_length"), service.model.max_context),
    }

    async def authorize(request: Request) -> None:
        if api_key and not secrets.compare_digest(bearer_token(request).encode(), api_key.encode()):
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    guarded = APIRouter(dependencies=[Depends(authorize)])

    @guarded.post("/v1/completions")
    async def complete() -> Response:
        return RequestHandler(service, CompletionRequest, CompletionResponse)

    @guarded.post("/v1/chat/completions")
    async def chat() -> Response:
        return RequestHandler(service, ChatRequest, ChatResponse)

    @guarded.post("/v1/responses")
    async def respond() -> Response:
        return RequestHandler(service, ResponsesRequest, ResponsesOutput)

    @guarded.post("/tokenize")
    async def tokenize() -> Response:
        return RequestHandler(service, TokenizeRequest)

    @guarded.post("/detokenize")
    async def detokenize() -> Response:
        return RequestHandler(service, DetokenizeRequest)

    @guarded.get("/tokenizer_info")
    async def describe_tokenizer() -> Json:
        conventions = service.model.conventions
        return {**conventions.special_tokens, "chat_template": conventions.chat_template}

    @guarded.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [model]}

    @guarded.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Json:
        check_model(name, service.name)
        return model

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Json:
        service.check_health()
        return {"status": "ok"}

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error.response()

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        return ApiError(error.status_code, f"{error.detail}.").response()

    app.include_router(guarded)
    return app
