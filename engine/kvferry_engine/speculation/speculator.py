"""Chooses the drafts of each step: those with which it should give the most tokens a second.

A draft needs the answer's latest token, so steps that draft do not overlap. While drafts would not pay, steps overlap
as usual, and a few requests go on guessing in order to tell when they would.
"""

from __future__ import annotations

from collections.abc import Sequence

from kvferry_engine.request import Request
from kvferry_engine.speculation.costs import Costs
from kvferry_engine.step import SHORT_EXTENSION, Draft, Span, Step

LONGEST_DRAFT = SHORT_EXTENSION - 1
_WORTH_WAITING = 0.05  # the gain in tokens a second that makes up for steps not overlapping
_KEPT = 0.8  # of the recent gain, at each step
_MOST_DRAFTERS = 32  # in a step, which bounds the time spent on guessing
_MOST_EXTRA = 63  # rows
_WATCHED = 2  # requests that guess while steps overlap
_WATCH_STEPS = 32  # before others take their turn


class Speculator:
    def __init__(self, costs: Costs, most_rows: int) -> None:
        self.drafted_tokens = self.accepted_tokens = self.forced_tokens = 0
        self._costs, self._most_rows = costs, most_rows
        self._gain = 0.0
        self._steps = 0

    @property
    def pays(self) -> bool:
        """Whether the next step should wait for the last one's tokens."""
        return self._gain > _WORTH_WAITING

    def drafts(self, step: Step) -> dict[Request, Draft]:
        """For a step of only answers, of which no other step is in flight."""
        return self._plan(step, step.spans[:_MOST_DRAFTERS], 1)

    def watch(self, step: Step) -> None:
        """Judge by a few of a step's answers what drafts would have gained."""
        answers = step.spans
        self._steps += 1
        first = self._steps // _WATCH_STEPS * _WATCHED % len(answers) if len(answers) > _WATCHED else 0
        watched = answers[first : first + _WATCHED]
        self._plan(step, watched, min(len(answers), _MOST_DRAFTERS) // len(watched))

    def time(self, step: Step, seconds: float) -> None:
        if step.spans and not step.prompt_rows:
            self._costs.add(step.rows, step.context, seconds)

    def count(self, draft: Draft) -> None:
        self.drafted_tokens += len(draft.tokens)
        self.accepted_tokens += draft.accepted
        self.forced_tokens += sum(draft.forced[: draft.accepted])

    def _plan(self, step: Step, asked: Sequence[Span], copies: int) -> dict[Request, Draft]:
        """Each of `asked` stands for `copies` of the answers."""
        rows = len(step.spans)
        spare = min(self._most_rows - rows, _MOST_EXTRA)
        if spare < 2 * _WORTH_WAITING * rows:  # even good guesses would hardly pay
            self._gain = 0.0
            return {}
        guesses = {
            request: request.drafter.guess(request.tokens, most)
            for request, *_ in asked
            if request.drafter
            and request.computed >= request.prompt_end
            and (most := min(LONGEST_DRAFT, spare, request.max_length - len(request.tokens) - 1)) > 0
        }
        # A guess is never likelier than the one before it, so the best are the start of each request's.
        offers = [(guess.chance, request) for request, own in guesses.items() for guess in own]
        offers.sort(key=lambda offer: -offer[0])
        chances = [chance for chance, _ in offers[:spare] for _ in range(copies)][:spare]
        best, gain = 0, 0.0
        if chances:
            curve = self._costs.curve(rows, step.context, len(chances))
            tokens = float(rows)
            for extra, chance in enumerate(chances, 1):
                tokens += chance
                if (more := tokens / rows * curve[0] / curve[extra] - 1) > gain:
                    best, gain = extra, more
        self._gain = _KEPT * self._gain + (1 - _KEPT) * gain
        drafts: dict[Request, Draft] = {}
        for _, request in offers[: best // copies]:
            draft = drafts.setdefault(request, Draft([], [], 0))
            guess = guesses[request][draft.usable]
            draft.tokens.append(guess.token)
            draft.forced.append(guess.forced)
            draft.usable += 1
        return drafts
