"""What one gateway has served since it started, as `/fleet` gives it. It imports nothing heavy, for `kvferry top`."""

from __future__ import annotations

import msgspec


class TenantTotals(msgspec.Struct):
    answered: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generation_tokens: int = 0


class Totals(msgspec.Struct):
    id: str  # new at every start, so that a reader never subtracts one gateway's totals from another's
    first_tokens: int
    first_token_seconds: float
    later_tokens: int
    later_token_seconds: float
    tenants: dict[str, TenantTotals]
