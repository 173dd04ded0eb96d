"""Reads `/fleet`. The key goes to the address given and nowhere else: there are no redirects and no proxies."""

from __future__ import annotations

import http.client
import time
from contextlib import closing, suppress
from urllib.parse import quote, urlsplit

import msgspec

from kvferry_gateway.totals import Totals
from kvferry_protocol.errors import SetupError
from kvferry_protocol.messages import Status, Tier

TIMEOUT_SECONDS = 5.0
_MOST_BYTES = 16 * 2**20


class WorkerReading(Status, kw_only=True):
    id: str
    role: str
    capacity_bytes: dict[Tier, int]


class Reading(msgspec.Struct):
    model: str
    tenant: str
    gateway: Totals
    workers: list[WorkerReading]
    taken: float = msgspec.field(default_factory=time.monotonic)


def printable(text: str) -> str:
    """A server's text, with nothing in it that a terminal would obey."""
    return "".join(character if character.isprintable() else "?" for character in text[:200])


class Gateway:
    """`url` may lack its scheme, and may end in /v1 as clients' base URLs do."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self._address, scheme, prefix = _parse(url)
        self._kind = http.client.HTTPSConnection if scheme == "https" else http.client.HTTPConnection
        self._path = quote(f"{prefix}/fleet", safe="/%")
        if api_key and not api_key.isprintable():
            raise SetupError("--api-key cannot contain a line break or a control character")
        self._headers = {"Authorization": f"Bearer {api_key}".encode()} if api_key else {}
        self.url = printable(f"{scheme}://{self._address}{prefix}")

    def read(self) -> Reading:
        try:
            with closing(self._kind(self._address, timeout=TIMEOUT_SECONDS)) as connection:
                connection.request("GET", self._path, headers=self._headers)
                response = connection.getresponse()
                body = response.read(_MOST_BYTES)
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or str(error)
            raise SetupError(f"cannot reach {self.url}: {printable(cause)}") from error
        if response.status == 401:
            problem = "refused the key" if self._headers else "needs a key"
            raise SetupError(f"{self.url} {problem}; give one with --api-key or KVFERRY_API_KEY")
        if response.status == 403:
            raise SetupError(f"{self.url} shows its fleet only to an admin, and this key is not an admin's")
        if response.status != 200:
            place = response.getheader("Location")
            pointer = f", pointing to {printable(place)}" if place else ""
            raise SetupError(f"{self.url}/fleet answered with status {response.status}{pointer}")
        try:
            return msgspec.json.decode(body, type=Reading)
        except ValueError as error:
            raise SetupError(f"{self.url} is not a kvferry gateway of this version: {printable(str(error))}") from error


def _parse(url: str) -> tuple[str, str, str]:
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        plain = parts.netloc.isprintable() and not {" ", "@"} & set(parts.netloc) and parts.port != 0
        if plain and parts.scheme in ("http", "https") and parts.hostname and parts.hostname.encode("idna"):
            return parts.netloc, parts.scheme, parts.path.rstrip("/").removesuffix("/fleet").removesuffix("/v1")
    # The URL is not repeated, since it may hold a password.
    raise SetupError("URL must look like http://127.0.0.1:8000 or https://llm.example.com; a key goes in --api-key")
