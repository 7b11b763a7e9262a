"""The routes."""

import time
from datetime import UTC, datetime

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse

from trtgen.serve.anthropic_api.errors import anthropic_error_body
from trtgen.serve.anthropic_api.request import CountTokensBody, MessagesBody
from trtgen.serve.anthropic_api.response import MessagesBuilder
from trtgen.serve.auth import check_api_key
from trtgen.serve.errors import ApiError, check_model, openai_error_body
from trtgen.serve.handler import Endpoint, RequestHandler
from trtgen.serve.openai_api.chat_response import ChatBuilder
from trtgen.serve.openai_api.completion_response import CompletionBuilder
from trtgen.serve.openai_api.request import ChatBody, CompletionBody
from trtgen.serve.protocol.body import Json
from trtgen.serve.request_log import RequestLogMiddleware
from trtgen.serve.responses_api.request import ResponsesBody
from trtgen.serve.responses_api.response import ResponsesBuilder
from trtgen.serve.state import ServerState
from trtgen.serve.tokenizer_api.request import DetokenizeBody, TokenizeBody

POST_ENDPOINTS = {
    "/v1/chat/completions": Endpoint(ChatBody, ChatBuilder),
    "/v1/completions": Endpoint(CompletionBody, CompletionBuilder),
    "/v1/responses": Endpoint(ResponsesBody, ResponsesBuilder),
    "/v1/messages": Endpoint(MessagesBody, MessagesBuilder, anthropic_error_body),
    "/v1/messages/count_tokens": Endpoint(CountTokensBody, error_body=anthropic_error_body),
    "/tokenize": Endpoint(TokenizeBody),
    "/detokenize": Endpoint(DetokenizeBody),
}
# What other servers offer under paths that contain these words.
MISSING_FEATURES = {
    **dict.fromkeys(("embeddings", "embed", "pooling"), "embeddings"),
    **dict.fromkeys(("rerank", "score", "classify"), "reranking or classification"),
    **dict.fromkeys(("batches", "files"), "batch jobs. Use `trtgen generate --file`"),
    "audio": "audio",
    "images": "image generation",
    "moderations": "moderation",
    "conversations": "conversation objects. Use previous_response_id",
    "compact": "compaction",
}


def create_app(state: ServerState) -> FastAPI:
    async def authorize(http: Request) -> None:
        check_api_key(http, state.config.api_key)

    guarded = APIRouter(dependencies=[Depends(authorize)])
    for path, endpoint in POST_ENDPOINTS.items():
        _add_post_route(guarded, path, endpoint, state)
    _add_stored_response_routes(guarded, state)
    _add_information_routes(guarded, state)

    app = FastAPI(openapi_url=None)
    app.include_router(guarded)

    @app.get("/health")
    async def health() -> Json:
        state.check_health()
        return {"status": "ok"}

    app.add_exception_handler(ApiError, _error_response)
    app.add_exception_handler(HTTPException, _error_response)
    if state.config.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=state.config.origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", "Retry-After"],
        )
    app.add_middleware(RequestLogMiddleware)
    return app


def _add_post_route(router: APIRouter, path: str, endpoint: Endpoint, state: ServerState) -> None:
    @router.post(path)
    async def handle(http: Request) -> Response:
        return RequestHandler(state, endpoint, http)


def _add_stored_response_routes(router: APIRouter, state: ServerState) -> None:
    @router.get("/v1/responses/{response_id}")
    async def get_response(http: Request, response_id: str) -> Response:
        if http.query_params.get("stream") == "true":
            raise ApiError(400, "A stored response cannot be streamed.", "stream")
        stored = state.store.get(state.client_of(http).owner, response_id)
        return Response(stored.body, media_type="application/json")

    @router.delete("/v1/responses/{response_id}")
    async def delete_response(http: Request, response_id: str) -> Json:
        state.store.delete(state.client_of(http).owner, response_id)
        return {"id": response_id, "object": "response", "deleted": True}


def _add_information_routes(router: APIRouter, state: ServerState) -> None:
    model = _describe_model(state.config.name, state.model_info.max_context)

    @router.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [model], "has_more": False}

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Json:
        check_model(name, state.config.name)
        return model

    @router.get("/tokenizer_info")
    async def describe_tokenizer() -> Json:
        conventions = state.model_info.conventions
        return {**conventions.special_tokens, "chat_template": conventions.chat_template}

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(state.metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _describe_model(name: str, max_context: int) -> Json:
    created = int(time.time())
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "trtgen",
        # OpenAI's API has no field for the context, and clients look for either of these.
        "max_model_len": max_context,
        "context_length": max_context,
        # These are the fields of Anthropic's API, which has the same route.
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "max_input_tokens": max_context,
    }


async def _error_response(http: Request, raised: Exception) -> Response:
    path = http.scope["path"]
    if isinstance(raised, HTTPException):
        raised = _no_such_route(path, raised)
    error = ApiError.of(raised)
    is_anthropic = "/v1/messages" in path or "anthropic-version" in http.headers
    body = anthropic_error_body(error) if is_anthropic else openai_error_body(error)
    return JSONResponse(body, error.status, error.headers())


def _no_such_route(path: str, raised: HTTPException) -> ApiError:
    for word in path.split("/"):
        if word in MISSING_FEATURES:
            return ApiError(404, f"trtgen generates text. It has no {MISSING_FEATURES[word]}.")
    if raised.status_code == 404:
        routes = ", ".join(POST_ENDPOINTS)
        return ApiError(404, f"There is no route {path!r:.80}. The main ones are {routes}.")
    return ApiError(raised.status_code, f"{raised.detail}.")
