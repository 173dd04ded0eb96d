"""A service's generated secrets. The Secret is their only record: a value found there is kept, whoever wrote it."""

from __future__ import annotations

import base64
import hmac
import secrets
from collections.abc import Iterable, Mapping

API_KEY = "api-key"
OPERATOR_KEY = "operator-key"
FLEET_SECRET = "fleet-secret"
REDIS_PASSWORD = "redis-password"

Credentials = Mapping[str, str]  # In base64, as in a Secret's data.


def complete(stored: Credentials) -> Credentials:
    """Keep what is stored and generate the rest, in hex so that it needs no quoting in a URL or a config file."""
    return {
        name: stored[name]
        if base64.b64decode(stored.get(name, "")).strip()
        else base64.b64encode(secrets.token_hex(32).encode()).decode()
        for name in (API_KEY, OPERATOR_KEY, FLEET_SECRET, REDIS_PASSWORD)
    }


def digest(credentials: Credentials, names: Iterable[str]) -> str:
    """Changes when one of the named values does. It is keyed, so it is no help in guessing a weak one."""
    values = " ".join(credentials[name] for name in names)
    return hmac.digest(credentials[FLEET_SECRET].encode(), values.encode(), "sha256").hex()[:16]
