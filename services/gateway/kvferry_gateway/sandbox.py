"""The clock on chat templates. Jinja's sandbox keeps a template from Python's internals, but not from running forever.

Each loop and macro of a template is made to look at a deadline, so a runaway one is stopped on any thread.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from jinja2 import Environment, pass_context
from jinja2.defaults import DEFAULT_FILTERS

MAX_RENDER_SECONDS = 10.0
_CHECK = " %}{% if 0 | kvferry_check %}{% endif "  # goes before a tag's own end, which so keeps its whitespace control
_deadline = ContextVar("deadline", default=math.inf)

Result = TypeVar("Result")


class OutOfTime(Exception):
    """A template ran past `deadline`."""

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline


@pass_context  # or Jinja would work it out once, as a constant
def _check(context: Any, value: Any) -> None:
    if time.monotonic() > _deadline.get():
        raise OutOfTime(_deadline.get())


DEFAULT_FILTERS["kvferry_check"] = _check  # transformers makes the environment, and lets no function into it


@functools.lru_cache(64)
def clocked(source: str) -> str:
    """A template that renders the same text, and can be stopped by `within`."""
    pieces, tag = [], None
    for _, kind, text in Environment(keep_trailing_newline=True).lex(source):
        if kind == "block_begin":
            tag = None
        elif kind == "name":
            tag = tag or text
        elif kind == "block_end" and tag in ("for", "macro", "call", "block"):
            pieces.append(_CHECK)
        pieces.append(text)
    return "".join(pieces)


def within(seconds: float, work: Callable[[], Result], late: Callable[[], Result]) -> Result:
    """The result of `work`, or of `late` if a template is still running after `seconds`. Calls may be nested."""
    deadline = time.monotonic() + seconds
    token = _deadline.set(min(deadline, _deadline.get()))
    try:
        return work()
    except OutOfTime as error:
        if error.deadline != deadline:
            raise
    finally:
        _deadline.reset(token)
    return late()
