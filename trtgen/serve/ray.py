"""The same API as a Ray Serve application. Each replica is the front end of a server."""

from typing import Any

from fastapi import FastAPI
from ray import serve

from trtgen.executor.limits import DEFAULT_BATCH
from trtgen.reporting import log
from trtgen.serve import settings
from trtgen.serve.app import create_app
from trtgen.serve.service import Service


class Replica:
    async def __init__(  # type: ignore[misc]  # Ray awaits it, in the event loop of the requests
        self,
        name: str | None = None,
        max_queue: int = settings.MAX_QUEUE,
        cache_scope: settings.CacheScope = "client",
        allow_origin: str | list[str] | None = None,
        **arguments: Any,
    ) -> None:
        self._key, self._origins = settings.api_key(), settings.origins(allow_origin)
        if not self._key:
            log.warning(settings.NO_KEY)
        self._service = Service({"device": "cuda"} | arguments, name, max_queue, cache_scope)
        await self._service.start()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._service, self._key, self._origins)

    async def check_health(self) -> None:
        """Ray replaces a replica whose loop has failed."""
        self._service.check_health()


def application(arguments: dict[str, Any]) -> Any:
    """`arguments` are those of Generator, and the others of `Replica`."""
    gpus = 0 if arguments.get("device") == "cpu" else 1
    batch = arguments.get("max_batch") or DEFAULT_BATCH
    places = batch + arguments.get("max_queue", settings.MAX_QUEUE)
    deployment = serve.deployment(
        name="trtgen", ray_actor_options={"num_gpus": gpus}, max_ongoing_requests=places
    )
    return deployment(serve.ingress()(Replica)).bind(**arguments)
