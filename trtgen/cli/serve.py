"""`trtgen serve`: the HTTP server."""

from typing import Annotated

from typer import Option

from trtgen.cli.flags import LoadSettings, Model
from trtgen.errors import TrtgenError
from trtgen.serve import settings as serving


def serve(
    engine: Model,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None, Option(help=f"Clients must send it. Default: ${serving.KEY_VARIABLE}.")
    ] = None,
    name: Annotated[
        str | None, Option(help="What clients call the model. Default: ENGINE.")
    ] = None,
    max_queue: Annotated[
        int, Option(min=0, help="How many choices may wait for a place in the batch.")
    ] = serving.MAX_QUEUE,
    cache_scope: Annotated[
        serving.CacheScope,
        Option(help="Who shares cached prefixes: one client, all with the same key, or all."),
    ] = "client",
    allow_origin: Annotated[
        list[str] | None,
        Option(help="Let web pages of this origin, or * for any, call it. May be repeated."),
    ] = None,
    *,
    settings: LoadSettings,
) -> None:
    """Serve OpenAI's API for completions, chat and responses."""
    try:
        from trtgen.serve import server, service
    except ImportError as error:
        raise TrtgenError(f"{error}. Run: pip install 'trtgen[serve]'") from error
    key, origins = serving.api_key(api_key), serving.origins(allow_origin)
    arguments = {"engine": engine, **settings}
    with server.reserve(host, port) as listener:
        server.run(service.Service(arguments, name, max_queue, cache_scope), listener, key, origins)
