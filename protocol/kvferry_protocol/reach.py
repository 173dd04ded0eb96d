"""How far back a layer group looks, and so which pages a prefix needs before work can resume from it.

Workers and gateways both decide by these rules, so a hit that a gateway predicts is one that the worker finds.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import msgspec


class Full(msgspec.Struct, frozen=True, tag="full"):
    """Attends to every earlier token."""

    def first_visible(self, position: int) -> int:
        """The earliest position that the token at `position` attends to."""
        return 0

    def most_pages(self, length: int, in_flight: int, page_size: int) -> int:
        """The most pages held at once by a request of `length` tokens, `in_flight` of them being computed."""
        return -(-length // page_size)


class Sliding(msgspec.Struct, frozen=True, tag="sliding"):
    """Attends to the last `window` tokens, itself included."""

    window: int

    def first_visible(self, position: int) -> int:
        return max(0, position - self.window + 1)

    def most_pages(self, length: int, in_flight: int, page_size: int) -> int:
        # The extra page is there because a window need not start on a page boundary.
        return min(-(-(self.window - 1 + in_flight) // page_size) + 1, -(-length // page_size))


class Chunked(msgspec.Struct, frozen=True, tag="chunked"):
    """Attends to the earlier tokens of its own run of `size` tokens."""

    size: int

    def first_visible(self, position: int) -> int:
        return position - position % self.size

    def most_pages(self, length: int, in_flight: int, page_size: int) -> int:
        misaligned = self.size % page_size != 0
        return min(-(-(self.size + in_flight) // page_size) + misaligned, -(-length // page_size))


Reach = Full | Sliding | Chunked


def needed_pages(reach: Reach, pages: int, page_size: int) -> range:
    """The indices of the pages that a group needs to resume after a prefix of `pages` pages."""
    return range(reach.first_visible(pages * page_size) // page_size, pages)


def resume_point(
    reaches: Sequence[Reach], keys: Sequence[bytes], page_size: int, holds: Callable[[bytes, int], bool]
) -> int:
    """The most pages of `keys` after which every group has what it needs. `holds(key, group)` says what is there."""
    point = len(keys)
    for group, reach in enumerate(reaches):
        if isinstance(reach, Full):
            point = next((index for index in range(point) if not holds(keys[index], group)), point)
    local = [(group, reach) for group, reach in enumerate(reaches) if not isinstance(reach, Full)]
    while True:
        gaps = [
            next((index for index in needed_pages(reach, point, page_size) if not holds(keys[index], group)), point)
            for group, reach in local
        ]
        # Every point between a group's first gap and this one needs the missing page too.
        earlier = min(gaps, default=point)
        if earlier == point:
            return point
        point = earlier
