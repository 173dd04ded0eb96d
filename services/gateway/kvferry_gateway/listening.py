"""Where the gateway listens, and for whom. A gateway that others can reach always has a key.

It imports nothing heavy, so that the launcher can find a taken port before it downloads a model.
"""

from __future__ import annotations

import ipaddress
import secrets
import socket

from kvferry_protocol.errors import SetupError
from kvferry_protocol.settings import GatewaySettings


def bind(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise SetupError(f"cannot listen on {host} port {port}: {error.strerror}; change --host or --port") from error


def api_keys(settings: GatewaySettings, host: str) -> list[str]:
    """The keys that a gateway listening on `host` accepts. With none, it is open."""
    keys = [key.get_secret_value() for key in settings.api_key]
    if keys or settings.disable_auth or ipaddress.ip_address(host).is_loopback:
        return keys
    key = f"kvf-{secrets.token_urlsafe(24)}"
    print(f"Others can reach {host} and no --api-key was given, so clients must present this key: {key}", flush=True)
    return [key]
