"""Who may call, and whose cache they use. Every path needs a key unless it is listed here as open."""

from __future__ import annotations

import hmac
import re
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvferry_gateway.errors import ApiError

ANONYMOUS = "anonymous"
OPEN_PATHS = frozenset({"/health", "/metrics"})
_SANE_REQUEST_ID = re.compile(rb"[\w.:=+/-]{1,128}")


class Tenant(NamedTuple):
    label: str  # public: it is in the metrics, which need no key
    salt: bytes


class Tenants:
    """Each key is a tenant of its own, and an admin. Without keys, everyone is one tenant."""

    def __init__(self, keys: Sequence[str], secret: str) -> None:
        self._secret = secret.encode()
        # A label is signed too: against a plain hash, anyone could test guesses at the key without asking the gateway.
        tenants = [
            Tenant(self._sign(b"label", key).hex()[:12], self._sign(b"key", key)) for key in map(str.encode, keys)
        ]
        self._by_salt = {tenant.salt: tenant for tenant in tenants}
        self._anonymous = None if keys else Tenant(ANONYMOUS, self._sign(b"anonymous", b""))
        self.labels = [tenant.label for tenant in tenants] or [ANONYMOUS]

    def identify(self, authorization: bytes) -> Tenant | None:
        """The caller's tenant, or None if the caller has no valid key."""
        if self._anonymous:
            return self._anonymous
        scheme, _, key = authorization.partition(b" ")
        # Only keyed digests are compared, so the time taken says nothing of any key.
        return self._by_salt.get(self._sign(b"key", key.strip())) if scheme.lower() == b"bearer" else None

    def _sign(self, kind: bytes, name: bytes) -> bytes:
        return hmac.digest(self._secret, b"tenant\0%b\0%b" % (kind, name), "sha256")


def subdivide(salt: bytes, cache_salt: str) -> bytes:
    """A part of a tenant's cache. No `cache_salt` leads into another tenant's."""
    return hmac.digest(salt, cache_salt.encode(), "sha256") if cache_salt else salt


def error_response(error: ApiError, headers: dict[str, str] | None = None) -> Response:
    return Response(error.body(), error.status, headers, "application/json")


class Gate:
    """Gives each request an id and a tenant in its scope, or refuses it before its body is read."""

    def __init__(self, app: ASGIApp, tenants: Tenants) -> None:
        self._app = app
        self._tenants = tenants

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        request_id = headers.get(b"x-request-id", b"")
        if not _SANE_REQUEST_ID.fullmatch(request_id):
            request_id = secrets.token_hex(12).encode()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
            await send(message)

        app = self._app
        scope["request_id"] = request_id.decode()
        scope["tenant"] = self._tenants.identify(headers.get(b"authorization", b""))
        # This is the path that the router sees. A URL rebuilt from the Host header could be made to look open.
        if scope["tenant"] is None and scope["path"] not in OPEN_PATHS:
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            app = error_response(ApiError(message, status=401, code="invalid_api_key"), {"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send_with_id)
