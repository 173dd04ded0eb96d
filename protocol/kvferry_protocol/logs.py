"""One log format for every process. Lines about a request start with `request <id>`; prompts and keys never appear.

Libraries log only from warnings up, whatever the level: below that they quote what they send and receive.
"""

from __future__ import annotations

import copy
import logging
import traceback


class _Discreet(logging.Formatter):
    """Shows where an exception came from and its type. Its message is left out, since it often quotes its input."""

    def format(self, record: logging.LogRecord) -> str:
        record = copy.copy(record)
        if record.name == "asyncio":  # its further lines show the task's result or the callback's arguments
            record.msg, record.args = record.getMessage().partition("\n")[0].partition("(")[0], None
        if record.exc_info and record.exc_info[1]:
            record.exc_text = _trace(record.exc_info[1], set())
        return super().format(record)


def _trace(error: BaseException, seen: set[int]) -> str:
    seen.add(id(error))
    causes = [
        error.__cause__ or error.__context__,
        *(error.exceptions if isinstance(error, BaseExceptionGroup) else ()),
    ]
    earlier = "".join(f"{_trace(cause, seen)}\n\nThat led to:\n" for cause in causes if cause and id(cause) not in seen)
    frames = "".join(traceback.format_tb(error.__traceback__))
    reason = f": {error.strerror}" if isinstance(error, OSError) and error.strerror else ""
    return f"{earlier}Traceback (most recent call last):\n{frames}{type(error).__name__}{reason}"


def formatter(process: str) -> logging.Formatter:
    """The gateway is the process that holds prompts as text, and clients' keys."""
    kind = _Discreet if process == "gateway" else logging.Formatter
    return kind(f"%(asctime)s %(levelname)-7s {process:<7} %(message)s")


def configure_logging(process: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(formatter(process))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("kvferry").setLevel(level.upper())


log = logging.getLogger("kvferry")
