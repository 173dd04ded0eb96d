"""The bound of a queue that tenants share. Any tenant may fill it, and none can shut another out.

A full queue still takes from a tenant that holds less than an equal share. So if tenants fill it one after another, it
holds its bound, and half of it, and a third, and so on.
"""

from __future__ import annotations


class Quota:
    def __init__(self, most: int) -> None:
        self.most = most
        self.total = 0
        self._held: dict[str, int] = {}

    def refuses(self, tenant: str, scale: int = 1) -> bool:
        """The newcomer's size does not count, so that a large request is as welcome as a small one."""
        most = self.most * scale
        return self.total >= most and self._held.get(tenant, 0) * len(self._held) >= most

    def add(self, tenant: str, amount: int) -> None:
        """A negative amount gives room back."""
        self.total += amount
        if held := self._held.pop(tenant, 0) + amount:
            self._held[tenant] = held
