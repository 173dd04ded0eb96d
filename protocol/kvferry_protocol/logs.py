"""One log format for every process. Lines about a request start with `request <id>`; prompts and keys never appear."""

from __future__ import annotations

import logging


def configure_logging(process: str, level: str) -> None:
    logging.basicConfig(format=f"%(asctime)s %(levelname)-7s {process:<7} %(message)s", level=logging.WARNING)
    logging.getLogger("kvferry").setLevel(level.upper())


log = logging.getLogger("kvferry")
