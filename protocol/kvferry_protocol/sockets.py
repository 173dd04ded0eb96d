"""Takes a process's port early, so that a port in use is reported before a model is loaded."""

from __future__ import annotations

import socket

from kvferry_protocol.errors import SetupError


def bind(host: str, port: int, *, listen: bool) -> socket.socket:
    """Until it listens, the socket refuses connections, which tells probes and gateways that a worker is not ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        if listen:
            listener.listen()
    except (OSError, TypeError) as error:  # TypeError is for a host name that cannot be encoded
        listener.close()
        raise SetupError(f"cannot listen on {host} port {port}: {error}; change --host or --port") from error
    return listener
