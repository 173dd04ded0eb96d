"""Why a fetch ended early."""

from __future__ import annotations

from kvferry_protocol.messages import FetchFailure


class FetchError(Exception):
    def __init__(self, reason: FetchFailure, message: str) -> None:
        super().__init__(message)
        self.reason: FetchFailure = reason
