"""Which keys a gateway accepts. One that others can reach always has a key.

It imports nothing heavy, so that the launcher can settle the keys before it downloads a model.
"""

from __future__ import annotations

import ipaddress
import secrets

from kvferry_gateway import tenants_file
from kvferry_protocol.settings import GatewaySettings


def api_keys(settings: GatewaySettings, host: str) -> list[str]:
    """The bare keys that a gateway listening on `host` accepts. With none, and no file of any, it is open."""
    if settings.tenants_file:
        tenants_file.parse(tenants_file.read(settings.tenants_file))  # a mistake is named before the model is fetched
    for path in settings.api_key_file:
        tenants_file.parse_keys(tenants_file.read(path, tenants_file.KEYS_FLAG))
    has_files = settings.tenants_file or settings.api_key_file
    keys = [key.get_secret_value() for key in settings.api_key]
    if keys or has_files or settings.disable_auth or ipaddress.ip_address(host).is_loopback:
        return keys
    key = f"kvf-{secrets.token_urlsafe(24)}"
    print(f"Others can reach {host} and no --api-key was given, so clients must present this key: {key}", flush=True)
    return [key]
