"""Serving with uvicorn."""

import asyncio
import ipaddress
import os
import signal
import socket
import sys
from functools import partial

import uvicorn

from trtgen.errors import TrtgenError
from trtgen.reporting import log
from trtgen.serve import settings
from trtgen.serve.app import create_app
from trtgen.serve.connection import Connection
from trtgen.serve.service import Service


def reserve(host: str, port: int) -> socket.socket:
    """Take the port before the slow loading. Connections wait until the server runs."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        # Not `create_server`: asyncio turns off Nagle's delay only if the protocol is named.
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind(address)
        listener.listen()
    except (OSError, UnicodeError) as error:
        raise TrtgenError(f"Cannot listen on {host}, port {port}: {error}") from error
    return listener


def run(service: Service, listener: socket.socket, api_key: str | None, origins: list[str]) -> None:
    """Until SIGTERM or Ctrl-C, after which the requests that are open may finish."""
    if sys.platform == "linux":  # it allows 1,024 open files unless it is asked
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    config = uvicorn.Config(
        partial(create_app, service, api_key, origins),
        factory=True,  # it is made once the model is loaded
        http=partial(Connection, service, {}),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=settings.IDLE_SECONDS,
        timeout_graceful_shutdown=settings.SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)
    host, port, *_ = listener.getsockname()
    if not (api_key or ipaddress.ip_address(host).is_loopback):
        log.warning(settings.NO_KEY)

    async def serve() -> None:
        try:
            await service.start()
            for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises them again at its end
                signal.signal(number, server.handle_exit)
            address = f"[{host}]" if ":" in host else host
            log.info(f"Serving {service.name} on http://{address}:{port}")
            await server.serve([listener])
        finally:
            service.close()

    with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(serve())
