import asyncio
import threading
from types import SimpleNamespace

from kvferry_operator.passes import Outcome, Passes

GONE = Outcome(gone=True)


async def until(check):
    while not check():
        await asyncio.sleep(0.01)


def passes_of(run):
    return Passes(lambda namespace, name, wake: SimpleNamespace(run=lambda afresh: run(name, wake)))


async def test_a_burst_of_events_during_a_pass_costs_one_more_and_stuck_services_hold_up_no_other(monkeypatch):
    monkeypatch.setattr("kvferry_operator.passes._TURN_SECONDS", 0.01)
    started, release, stuck = [], threading.Event(), [f"stuck-{number}" for number in range(100)]

    def run(name, wake):
        started.append(name)
        if name in stuck:
            release.wait()
        return GONE

    passes, tasks_before = passes_of(run), asyncio.all_tasks()
    for name in stuck:
        passes.request("team", name)
    await until(lambda: len(started) == len(stuck))
    for _ in range(50):
        passes.request("team", "stuck-0")
    passes.request("team", "quick")
    await until(lambda: "quick" in started)
    release.set()
    await until(lambda: asyncio.all_tasks() == tasks_before)
    assert started[len(stuck) :] == ["quick", "stuck-0"]


async def test_a_pass_is_run_again_without_an_event_if_it_raises_or_asks_to_be(caplog):
    steps = ["raise", "ask", "wake", "end"]

    def run(name, wake):
        match steps.pop(0):
            case "raise":
                raise OSError("the API server went away")
            case "ask":
                return Outcome(again_seconds=0)
            case "wake":
                wake()
                return Outcome()
        return GONE

    passes_of(run).request("team", "smol")
    await until(lambda: not steps)
    assert "team/smol" in caplog.text and "the API server went away" in caplog.text
