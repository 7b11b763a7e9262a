"""Serving from this process, with uvicorn."""

import gc
import ipaddress
import os
import signal
import socket

import uvicorn

from trtgen.errors import TrtgenError
from trtgen.reporting import log
from trtgen.serve.app import create_app
from trtgen.serve.service import Service
from trtgen.serve.settings import NO_KEY

SHUTDOWN_SECONDS = 120
# Longer than clients keep an idle connection, or their next request is lost as we close it.
IDLE_SECONDS = 120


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


def run(service: Service, listener: socket.socket, api_key: str | None) -> None:
    """Until SIGTERM or Ctrl-C, after which the requests that are open may finish."""
    host, port, *_ = listener.getsockname()
    if not (api_key or ipaddress.ip_address(host).is_loopback):
        log.warning(NO_KEY)
    config = uvicorn.Config(
        create_app(service, api_key),
        log_level="warning",
        ws="none",
        proxy_headers=False,
        lifespan="off",
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises them again when it is done
        signal.signal(number, server.handle_exit)
    gc.collect()
    gc.freeze()  # a full collection would stall every stream while it visits all modules
    log.info(f"Serving {service.name} on http://{f'[{host}]' if ':' in host else host}:{port}")
    server.run([listener])
