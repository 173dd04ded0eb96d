"""The flags of `kvferry top`."""

from __future__ import annotations

from pydantic import Field

from kvferry_protocol.settings import Secret, Settings


class TopSettings(Settings):
    url: str = Field(description="The gateway, such as http://127.0.0.1:8000.")
    api_key: list[Secret] = Field([], description="The key to present; of several, the first.")
    interval: float = Field(1.0, ge=0.1, le=3600, description="Seconds between readings.")
    once: bool = Field(False, description="Print one view and exit, as it does when the output is not a terminal.")
