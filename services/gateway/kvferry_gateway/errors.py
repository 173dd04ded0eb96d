"""The error that clients see, in OpenAI's shape. Its message names the cause, and never reaches the log."""

from __future__ import annotations

import msgspec


class ApiError(Exception):
    def __init__(self, message: str, *, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    def body(self) -> bytes:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return msgspec.json.encode({"error": error})


def too_long(message: str, param: str | None = None) -> ApiError:
    return ApiError(message, code="context_length_exceeded", param=param)
