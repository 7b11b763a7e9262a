"""The routes."""

import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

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
from trtgen.serve.request_log import ID_HEADERS, RequestLogMiddleware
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


def create_app(state: ServerState, id_headers: Sequence[str] = ID_HEADERS) -> Starlette:
    async def health(http: Request) -> Response:
        state.check_health()
        return JSONResponse({"status": "ok"})

    routes = [
        *(_post_route(state, path, endpoint) for path, endpoint in POST_ENDPOINTS.items()),
        *_stored_response_routes(state),
        *_information_routes(state),
        Route("/health", health),
    ]
    middleware = [Middleware(RequestLogMiddleware, id_headers=id_headers)]
    if state.config.origins:
        cors = Middleware(
            CORSMiddleware,
            allow_origins=state.config.origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", "Retry-After"],
        )
        middleware.append(cors)
    handlers = {ApiError: _error_response, HTTPException: _error_response}
    return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)


def _guarded_route(
    state: ServerState, method: str, path: str, respond: Callable[[Request], Response]
) -> Route:
    """Return a route that needs the API key."""

    async def authorize_and_respond(http: Request) -> Response:
        check_api_key(http, state.config.api_key)
        return respond(http)

    return Route(path, authorize_and_respond, methods=[method])


def _post_route(state: ServerState, path: str, endpoint: Endpoint) -> Route:
    return _guarded_route(state, "POST", path, partial(RequestHandler, state, endpoint))


def _stored_response_routes(state: ServerState) -> list[Route]:
    def get_response(http: Request) -> Response:
        if http.query_params.get("stream") == "true":
            raise ApiError(400, "A stored response cannot be streamed.", "stream")
        stored = state.store.get(state.client_of(http).owner, http.path_params["id"])
        return Response(stored.body, media_type="application/json")

    def delete_response(http: Request) -> Response:
        response_id = http.path_params["id"]
        state.store.delete(state.client_of(http).owner, response_id)
        return JSONResponse({"id": response_id, "object": "response", "deleted": True})

    return [
        _guarded_route(state, "GET", "/v1/responses/{id}", get_response),
        _guarded_route(state, "DELETE", "/v1/responses/{id}", delete_response),
    ]


def _information_routes(state: ServerState) -> list[Route]:
    base = state.config.name
    max_context = state.model_info.max_context
    models = {base: _describe_model(base, max_context)}
    for adapter in state.model_info.adapters:
        models[adapter] = _describe_model(adapter, max_context) | {"parent": base}

    def list_models(http: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(models.values()), "has_more": False})

    def get_model(http: Request) -> Response:
        check_model(http.path_params["name"], *models)
        return JSONResponse(models[http.path_params["name"]])

    def describe_tokenizer(http: Request) -> Response:
        conventions = state.model_info.conventions
        template = {"chat_template": conventions.chat_template}
        return JSONResponse({**conventions.special_tokens, **template})

    def metrics(http: Request) -> Response:
        return Response(generate_latest(state.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return [
        _guarded_route(state, "GET", "/v1/models", list_models),
        _guarded_route(state, "GET", "/v1/models/{name:path}", get_model),
        _guarded_route(state, "GET", "/tokenizer_info", describe_tokenizer),
        _guarded_route(state, "GET", "/metrics", metrics),
    ]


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
