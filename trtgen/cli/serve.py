"""`trtgen serve`: the HTTP server."""

from typing import Annotated

from typer import Option

from trtgen.cli.flags import LoadSettings, Model
from trtgen.errors import TrtgenError
from trtgen.serve.config import DEFAULT_MAX_QUEUE, KEY_VARIABLE, CacheScope, LogLevel, ServerConfig


def serve(
    engine: Model,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None, Option(help=f"Clients must send it. Default: ${KEY_VARIABLE}.")
    ] = None,
    name: Annotated[
        str | None,
        Option(
            "--name", "--served-model-name", help="What clients call the model. Default: ENGINE."
        ),
    ] = None,
    max_queue: Annotated[
        int, Option(min=0, help="How many choices may wait for room in the batch.")
    ] = DEFAULT_MAX_QUEUE,
    cache_scope: Annotated[
        CacheScope,
        Option(help="Who shares cached prefixes: one client, all with the same key, or all."),
    ] = "client",
    allow_origin: Annotated[
        list[str] | None,
        Option(help="Let web pages of this origin, or * for any, call it. May be repeated."),
    ] = None,
    log_level: Annotated[
        LogLevel, Option(help="With info or debug, each request gets a line in the log.")
    ] = "info",
    *,
    settings: LoadSettings,
) -> None:
    """Serve a model over HTTP, with OpenAI's and Anthropic's APIs."""
    try:
        from trtgen.serve import uvicorn_server
    except ImportError as error:
        raise TrtgenError(f"{error}. Run: pip install 'trtgen[serve]'") from error
    config = ServerConfig(
        name=name or str(engine),
        api_key=api_key,
        max_queue=max_queue,
        cache_scope=cache_scope,
        allow_origin=allow_origin,
        log_level=log_level,
    )
    with uvicorn_server.listen(host, port) as listener:
        uvicorn_server.run(config, {"engine": engine, **settings}, listener)
