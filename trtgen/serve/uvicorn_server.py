"""Running the server with uvicorn, as `trtgen serve` does."""

import asyncio
import ipaddress
import os
import signal
import socket
import sys
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import Any

import uvicorn

from trtgen.errors import TrtgenError
from trtgen.reporting import log
from trtgen.serve import limits
from trtgen.serve.app import create_app
from trtgen.serve.config import NO_KEY_WARNING, ServerConfig
from trtgen.serve.connection import LimitedConnection
from trtgen.serve.request_log import start_logging
from trtgen.serve.state import ServerState


def listen(host: str, port: int) -> socket.socket:
    """Take the port before the slow loading. Connections wait until the server runs."""
    try:
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = candidates[0]
        # asyncio turns Nagle's delay off only if the protocol is named, which create_server omits.
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind(address)
        listener.listen()
    except (OSError, UnicodeError) as error:
        raise TrtgenError(f"Cannot listen on {host}, port {port}: {error}") from error
    return listener


def run(config: ServerConfig, load_arguments: Mapping[str, Any], listener: socket.socket) -> None:
    """Serve until SIGTERM or Ctrl-C, and then let the open requests finish.

    If the model or a process fails, answer the open requests with errors, and raise the failure.
    """
    _raise_open_files_limit()
    loop_factory = uvicorn.Config("", log_config=None).get_loop_factory()
    with (
        closing(start_logging(config.log_level)),
        asyncio.Runner(loop_factory=loop_factory) as runner,
    ):
        runner.run(_serve(ServerState(config), load_arguments, listener))


async def _serve(
    state: ServerState, load_arguments: Mapping[str, Any], listener: socket.socket
) -> None:
    host, port, *_ = listener.getsockname()
    if not (state.config.api_key or ipaddress.ip_address(host).is_loopback):
        log.warning(NO_KEY_WARNING)
    with closing(state):
        await state.start(load_arguments)
        server = uvicorn.Server(_uvicorn_config(state))
        state.failure.add_done_callback(lambda _: setattr(server, "should_exit", True))
        # uvicorn raises a signal again after its shutdown, which would kill the process by default.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, server.handle_exit)
        address = f"[{host}]" if ":" in host else host
        # Scripts wait for this line to learn the port, so it does not depend on the log's level.
        print(f"Serving {state.config.name} on http://{address}:{port}", file=sys.stderr)
        await server.serve([listener])
        state.check_health()


def _uvicorn_config(state: ServerState) -> uvicorn.Config:
    max_connections = state.admission.capacity_with_reserve + limits.SPARE_CONNECTIONS
    return uvicorn.Config(
        create_app(state),
        http=partial(LimitedConnection, max_connections, {}),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        log_config=None,  # uvicorn's own would close the handler of trtgen's log.
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=limits.IDLE_SECONDS,
        timeout_graceful_shutdown=limits.SHUTDOWN_SECONDS,
    )


def _raise_open_files_limit() -> None:
    """Linux allows a process only 1,024 open files unless it asks for more."""
    if sys.platform == "linux":
        import resource

        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
