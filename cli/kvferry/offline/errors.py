"""What `generate` and `chat` raise, besides the `TypeError` of a wrong call."""

from __future__ import annotations


class InputError(ValueError):
    """An input that HTTP would refuse. `index` is its place in the batch; `param` and `code` are those of HTTP."""

    def __init__(
        self, message: str, index: int | None = None, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.index = index
        self.param = param
        self.code = code


class EngineError(RuntimeError):
    """The `LLM` can no longer answer: it was closed, or its engine failed, which is then the error's cause."""


def first_error(error: BaseException) -> BaseException:
    """The cause of a task group's end, without the groups around it."""
    return first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
