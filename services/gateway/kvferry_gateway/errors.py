"""The error that clients see, in OpenAI's shape. Its message names the cause, and never reaches the log."""

from __future__ import annotations

import math

import msgspec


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


def overloaded(retry_seconds: float, cause: str = "the workers' queues are full") -> ApiError:
    seconds = min(max(math.ceil(retry_seconds), 1), 60)  # OpenAI's clients ignore a longer wait
    error = ApiError(f"the service is overloaded: {cause}; try again in {seconds} s", status=429, code="overloaded")
    error.headers["Retry-After"] = str(seconds)
    return error
