"""The server as a Ray Serve application. Each replica is a front end with its own processes."""

from typing import Any

from ray import serve
from starlette.applications import Starlette

from trtgen.reporting import log
from trtgen.serve import limits
from trtgen.serve.app import create_app
from trtgen.serve.config import NO_KEY_WARNING, ServerConfig
from trtgen.serve.request_log import ANTHROPIC_ID_HEADER, start_logging
from trtgen.serve.state import ServerState

SERVER_SETTINGS = "name", "max_queue", "cache_scope", "allow_origin", "log_level"


class Replica:
    # Ray awaits this in the event loop that will handle the requests.
    async def __init__(self, **arguments: Any) -> None:  # type: ignore[misc]
        settings = {name: arguments.pop(name) for name in SERVER_SETTINGS if name in arguments}
        settings["name"] = settings.get("name") or str(arguments["engine"])
        config = ServerConfig(**settings)
        start_logging(config.log_level)
        if not config.api_key:
            log.warning(NO_KEY_WARNING)
        self._state = ServerState(config)
        await self._state.start({"device": "cuda"} | arguments)

    def __serve_build_asgi_app__(self) -> Starlette:
        # Ray's proxy adds X-Request-Id itself.
        return create_app(self._state, id_headers=[ANTHROPIC_ID_HEADER])

    async def check_health(self) -> None:
        """Raise an error if the server has failed. Ray then replaces the replica."""
        self._state.check_health()


def application(arguments: dict[str, Any]) -> Any:
    """Return the application for Ray Serve to deploy.

    `arguments` are those of Generator, and the `SERVER_SETTINGS`.
    """
    deployment = serve.deployment(
        name="trtgen",
        ray_actor_options={"num_gpus": 0 if arguments.get("device") == "cpu" else 1},
        # Only a loaded replica knows its capacity, and it admits clients fairly, as Ray's queue
        # does not. So Ray passes the requests on, and the replica refuses what it has no room for.
        max_ongoing_requests=limits.SPARE_CONNECTIONS,
    )
    return deployment(serve.ingress()(Replica)).bind(**arguments)
