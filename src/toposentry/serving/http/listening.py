"""Claims the service's port. This happens before the model loads, so a taken port is reported at once."""

import os
import socket

from toposentry.errors import ToposentryError, first_line


def bind(host: str, port: int) -> socket.socket:
    """Return a socket that holds the port, and refuses connections until it is told to listen."""
    # asyncio turns Nagle's algorithm off only if the protocol is named, and with it each answer takes 40 ms.
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        # A restart must not wait for the last run's connections to expire. On Windows it never does.
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        bound.bind((host, port))
    except (OSError, OverflowError, TypeError) as error:
        bound.close()
        raise ToposentryError(
            f"cannot listen on {url(host, port)} ({first_line(error)}); give another --port or --host"
        ) from error
    return bound


def url(host: str, port: int) -> str:
    """Return the address at which callers find the service."""
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
