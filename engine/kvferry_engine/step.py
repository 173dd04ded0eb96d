"""What one step computes, as the scheduler hands it to the runner."""

from __future__ import annotations

from dataclasses import dataclass, field

from kvferry_engine.cache.pool import Page
from kvferry_engine.request import Request

STEPS_IN_FLIGHT = 2
SHORT_EXTENSION = 16  # tokens that go ahead of longer prompts, and can run as rows of a decode batch

Span = tuple[Request, int, int, bool]  # the request, its first position and the one after its last, whether it samples


@dataclass(slots=True)
class Draft:
    """Guesses at an answer's next tokens. They end its span, and every row of that span samples."""

    tokens: list[int]
    forced: list[bool]  # whether each came from the grammar
    usable: int  # the sampler lowers it if the grammar allows nothing after one of them
    accepted: int = 0  # set by the commit

    def confirmed(self, samples: list[int]) -> list[int]:
        """Those of its rows' samples that follow only right guesses, and so are what plain steps would have given."""
        right = next((index for index in range(self.usable) if self.tokens[index] != samples[index]), self.usable)
        return samples[: right + 1]


@dataclass(slots=True)
class Step:
    spans: list[Span] = field(default_factory=list)
    new_pages: list[tuple[int, int, int, Page]] = field(default_factory=list)  # seat, index, group, page
    drafts: dict[Request, Draft] = field(default_factory=dict)
    prompt_rows: int = 0
    answer_rows: int = 0  # with the drafts
    context: int = 0  # the tokens before the answers' rows, in all

    @property
    def rows(self) -> int:
        return self.prompt_rows + self.answer_rows
