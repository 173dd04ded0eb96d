"""kvferry serves language models with prefill and decode in separate workers, or runs one in your own program.

The Python API is imported when it is first used, so that the `kvferry` command never waits for it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvferry.offline.errors import EngineError, InputError
    from kvferry.offline.llm import LLM
    from kvferry.offline.options import SamplingParams
    from kvferry.offline.outputs import CompletionOutput, Logprob, RequestOutput, ToolCall
    from kvferry_protocol.errors import SetupError

__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineError",
    "InputError",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "SetupError",
    "ToolCall",
]
_HOMES = {
    **dict.fromkeys(("EngineError", "InputError"), "kvferry.offline.errors"),
    **dict.fromkeys(("CompletionOutput", "Logprob", "RequestOutput", "ToolCall"), "kvferry.offline.outputs"),
    "LLM": "kvferry.offline.llm",
    "SamplingParams": "kvferry.offline.options",
    "SetupError": "kvferry_protocol.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kvferry' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
