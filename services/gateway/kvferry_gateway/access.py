"""Who may call, and whose cache they use. Every path needs a key unless it is listed here as open."""

from __future__ import annotations

import asyncio
import hmac
import re
import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvferry_gateway import tenants_file
from kvferry_gateway.errors import ApiError
from kvferry_gateway.tenants_file import KEYS_FLAG, TENANTS_FLAG, TenantsFileError
from kvferry_protocol.logs import log

ANONYMOUS = "anonymous"
OPEN_PATHS = frozenset({"/health", "/live", "/metrics"})
RELOAD_SECONDS = 0.5
_ADMIN_PATHS = frozenset({"/fleet"})
# A page of this machine, or an application with a scheme of its own. Any site can make its origin "null".
_LOCAL_ORIGIN = re.compile(
    rb"https?://(([\w-]+\.)*localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?|(?!https?:)[\w+.-]+://.*", re.IGNORECASE
)
_SANE_REQUEST_ID = re.compile(rb"[\w.:=+/-]{1,128}")


class Tenant(NamedTuple):
    label: str  # public: it is in the metrics, which need no key
    salt: bytes
    admin: bool = True


class _File(NamedTuple):
    path: str
    flag: str


class Tenants:
    """A bare key is an admin and a tenant of its own. With neither keys nor a file, everyone is one tenant."""

    def __init__(
        self, keys: Sequence[str], secret: str, file: str | None = None, key_files: Sequence[str] = ()
    ) -> None:
        self._secret = secret.encode()
        self._given = self._by_digest = self._bare(keys)
        files = [_File(file, TENANTS_FLAG)] if file else []
        files += [_File(path, KEYS_FLAG) for path in key_files]
        self.anonymous = None if keys or files else Tenant(ANONYMOUS, self._sign(b"anonymous", b""))
        self._contents = {each: tenants_file.read(*each) for each in files}
        self._loaded: dict[_File, dict[bytes, Tenant]] = {}
        for each, contents in self._contents.items():
            self._admit(each, self._parse(each, contents))

    @property
    def labels(self) -> list[str]:
        return [ANONYMOUS] if self.anonymous else list(dict.fromkeys(each.label for each in self._by_digest.values()))

    def identify(self, authorization: bytes) -> Tenant | None:
        """The caller's tenant, or None if the caller has no valid key."""
        if self.anonymous:
            return self.anonymous
        scheme, _, key = authorization.partition(b" ")
        # Only keyed digests are compared, so the time taken says nothing of any key.
        return self._by_digest.get(self._digest(key.strip())) if scheme.lower() == b"bearer" else None

    async def follow(self, changed: Callable[[list[str]], None]) -> None:
        """Reload a file whenever it changes, and pass on the labels. A bad one leaves its tenants as they were."""
        await asyncio.gather(*(self._follow(file, changed) for file in self._contents))

    async def _follow(self, file: _File, changed: Callable[[list[str]], None]) -> None:
        """The file is read by its path, and not watched: Kubernetes updates a Secret by swapping a link further up."""
        seen: bytes | str = self._contents[file]  # or why there are none
        settled = seen
        while True:
            await asyncio.sleep(RELOAD_SECONDS)
            before = seen
            try:
                seen = await asyncio.to_thread(tenants_file.read, *file)
            except TenantsFileError as error:
                seen = str(error)
            # Only what two reads agree on is taken, since half of a file may hold half of a key.
            if seen == before != settled:
                settled = seen
                await self._reload(file, settled)
                changed(self.labels)

    async def _reload(self, file: _File, contents: bytes | str) -> None:
        problem = contents
        if isinstance(contents, bytes):
            try:
                return self._admit(file, await asyncio.to_thread(self._parse, file, contents))
            except TenantsFileError as error:
                problem = str(error)
        log.error("keeping the last good tenants, because of %s", problem)

    def _parse(self, file: _File, contents: bytes) -> dict[bytes, Tenant]:
        if file.flag == KEYS_FLAG:
            return self._bare(tenants_file.parse_keys(contents))
        entries, named = tenants_file.parse(contents), {}
        for entry in entries:
            tenant = Tenant(entry.name, self._sign(b"name", entry.name.encode()), entry.admin)
            named.update({self._digest(key.encode()): tenant for key in entry.keys})
        log.info("loaded %d tenants with %d keys", len(entries), len(named))
        return named

    def _admit(self, file: _File, tenants: dict[bytes, Tenant]) -> None:
        self._loaded[file] = tenants
        self._by_digest = {
            key: tenant for each in (*self._loaded.values(), self._given) for key, tenant in each.items()
        }

    def _bare(self, keys: Sequence[str]) -> dict[bytes, Tenant]:
        # A label is signed too: against a plain hash, anyone could test guesses at the key without asking the gateway.
        tenants = [Tenant(self._sign(b"label", key).hex()[:12], self._digest(key)) for key in map(str.encode, keys)]
        return {tenant.salt: tenant for tenant in tenants}

    def _digest(self, key: bytes) -> bytes:
        return self._sign(b"key", key)

    def _sign(self, kind: bytes, name: bytes) -> bytes:
        return hmac.digest(self._secret, b"tenant\0%b\0%b" % (kind, name), "sha256")


def subdivide(salt: bytes, cache_salt: str) -> bytes:
    """A part of a tenant's cache. No `cache_salt` leads into another tenant's."""
    return hmac.digest(salt, cache_salt.encode(), "sha256") if cache_salt else salt


def error_response(error: ApiError, headers: dict[str, str] | None = None) -> Response:
    return Response(error.body(), error.status, error.headers | (headers or {}), "application/json")


class Gate:
    """Gives each request an id and a tenant in its scope, or refuses it before its body is read."""

    def __init__(self, app: ASGIApp, tenants: Tenants, *, any_origin: bool) -> None:
        self._app = app
        self._any_origin = any_origin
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
        if refusal := self._refusal(scope["path"], scope["tenant"], headers.get(b"origin")):
            app = error_response(refusal)
        await app(scope, receive, send_with_id)

    def _refusal(self, path: str, tenant: Tenant | None, origin: bytes | None) -> ApiError | None:
        if path in OPEN_PATHS:
            return None
        if tenant is None:
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            error = ApiError(message, status=401, code="invalid_api_key")
            error.headers["WWW-Authenticate"] = "Bearer"
            return error
        # Older Starlettes route a path that ends in a newline as if it did not.
        if path.removesuffix("\n") in _ADMIN_PATHS and not tenant.admin:
            return ApiError(f"{path} needs an admin key", status=403, code="admin_required")
        # Browsers name the page in every POST, also once its name has been made to resolve to this machine. The Host
        # header would not do: proxies and containers reach a loopback gateway under any name.
        if self._tenants.anonymous and not self._any_origin and origin and not _LOCAL_ORIGIN.fullmatch(origin):
            message = "a gateway without keys does not serve web pages of other hosts; use --api-key or --disable-auth"
            return ApiError(message, status=403, code="forbidden_origin")
        return None
