"""The error that clients see, in OpenAI's shape. Its message names the cause, and never reaches the log."""

from __future__ import annotations

import math
from typing import Literal

import msgspec

Queue = Literal["intake", "choices", "workers"]
_FULL: dict[Queue, str] = {
    "intake": "the gateway is taking in too many requests",
    "choices": "the gateway has too many choices in flight",
    "workers": "the workers' queues are full",
}


class ApiError(Exception):
    def __init__(self, message: str, *, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.headers: dict[str, str] = {}

    def body(self) -> bytes:
        kind = (
            "server_error"
            if self.status >= 500
            else "rate_limit_error"
            if self.status == 429
            else "invalid_request_error"
        )
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return msgspec.json.encode({"error": error})


def too_long(message: str, param: str | None = None) -> ApiError:
    return ApiError(message, code="context_length_exceeded", param=param)


class Overloaded(ApiError):
    def __init__(self, retry_seconds: int, queue: Queue) -> None:
        message = f"the service is overloaded: {_FULL[queue]}; try again in {retry_seconds} s"
        super().__init__(message, status=429, code="overloaded")
        self.retry_seconds, self.queue = retry_seconds, queue
        self.headers["Retry-After"] = str(retry_seconds)


def overloaded(retry_seconds: float, queue: Queue = "workers") -> Overloaded:
    return Overloaded(max(math.ceil(min(retry_seconds, 60)), 1), queue)  # OpenAI's clients ignore a longer wait
