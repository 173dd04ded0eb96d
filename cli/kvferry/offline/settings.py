"""The keywords of `LLM`: those settings of `kvferry serve` that mean something without a fleet."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from kvferry import flags
from kvferry.plan import ServeSettings
from kvferry_protocol.errors import SetupError
from kvferry_protocol.settings import ApiSettings, DiskSettings, EngineSettings, ModelSettings

KEYWORDS = frozenset(
    {*ModelSettings.model_fields, *EngineSettings.model_fields, *DiskSettings.model_fields, *ApiSettings.model_fields}
    - {
        "served_model_name",
        "disaggregate",
        "routing_policy",
        "restart_timeout",
        "enable_dp_attention",
        "max_queued_requests",
        "max_queued_tokens",
    }
    | {"core_table"}
)


def read_settings(keywords: Mapping[str, Any]) -> ServeSettings:
    check_names(keywords, KEYWORDS, "a setting of LLM")
    values = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in keywords.items()}
    if values.get("dtype"):
        values["dtype"] = str(values["dtype"]).removeprefix("torch.")
    return flags.parse(ServeSettings, values)


def check_names(names: Collection[str], known: Collection[str], what: str) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1, 0.75)
            hint = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(sorted(known))}"
            raise TypeError(f"{name!r} is not {what}; {hint}")


@contextmanager
def naming_keywords() -> Iterator[None]:
    """Where an error speaks of `--max-model-len`, let it speak of `max_model_len`."""
    try:
        yield
    except SetupError as error:
        message = re.sub(r" \(or KVFERRY_\w+\)", "", str(error))
        for name in KEYWORDS:
            message = message.replace(flags.flag_name(name), name)
        error.args = (message,)
        raise
