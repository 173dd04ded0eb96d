"""Whose turn it is. Each tenant has an account of the tokens computed for it, and the least served goes first.

Nobody saves up: a tenant that starts to wait is moved level with those that were waiting. A tenant that is alone is not
counted at all.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvferry_engine.request import Request

# An answer gives way to a tenant with nothing running once its own is this far ahead, plus the prompt that it may lose.
TURN_TOKENS = 256


@dataclass(slots=True, eq=False)
class Account:
    served: int = 0
    seats: int = 0
    waiting: list[Request] = field(default_factory=list)  # by rank


class Accounts(dict[str, Account]):
    def join(self, tenant: str, prompting: Sequence[Request]) -> Account:
        """The account for a request that is about to wait."""
        account = self.setdefault(tenant, Account())
        if len(self) > 1 and not account.waiting:
            # A paused request is not being passed over, so its tenant's count says nothing of where the others are.
            wanting = {other for other in self.values() if not all(request.paused for request in other.waiting)}
            wanting |= {request.account for request in prompting if not request.paused}
            level = min((other.served for other in wanting), default=max(other.served for other in self.values()))
            account.served = max(account.served, level)
        return account

    def in_turn(self) -> list[Account]:
        """Least served first. It forgets the tenants that have no request left."""
        if len(self) < 2:
            return list(self.values())
        for tenant in [tenant for tenant, account in self.items() if not (account.seats or account.waiting)]:
            del self[tenant]
        return sorted(self.values(), key=attrgetter("served"))


def last_in_line(requests: Sequence[Request]) -> Request:
    """The youngest request of the tenant that has been served most."""
    return max(requests, key=attrgetter("account.served", "arrival"))


def displaced(request: Request, answers: Sequence[Request], lead_tokens: int, *, for_seat: bool) -> Request | None:
    """The answer, if any, that should give up its seat and pages to a waiting request of a tenant that is behind.

    Its tenant must be `lead_tokens` ahead, and keep as much as the other will have, or they would keep trading places.
    Where there is too little to divide, tenants take turns.
    """

    def size(request: Request) -> int:
        return 1 if for_seat else len(request.tokens)

    account = request.account
    held: dict[Account, int] = {}
    youngest: dict[Account, Request] = {}
    for answer in answers:
        held[answer.account] = held.get(answer.account, 0) + size(answer)
        youngest[answer.account] = answer
    wanted = (account.seats if for_seat else held.get(account, 0)) + size(request)
    for other in sorted(held, key=held.__getitem__, reverse=True):
        answer, lead = youngest[other], other.served - account.served
        if lead > lead_tokens and held[other] - size(answer) >= wanted:
            return answer
        if not account.seats and lead > TURN_TOKENS + answer.prompt_end:
            return answer
    return None
