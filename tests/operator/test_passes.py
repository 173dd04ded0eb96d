import asyncio
import threading

from kvferry_operator.passes import Passes
from kvferry_operator.reconcile import Outcome


async def until(check):
    while not check():
        await asyncio.sleep(0.01)


async def test_a_burst_of_events_during_a_pass_costs_one_more_and_holds_up_no_other_service():
    started, release = [], threading.Event()

    def new_pass(namespace, name):
        def run():
            started.append(name)
            if name == "slow":
                release.wait()
            return Outcome.GONE

        return run

    passes, tasks_before = Passes(new_pass), asyncio.all_tasks()
    passes.request("team", "slow")
    await until(lambda: started)
    for _ in range(50):
        passes.request("team", "slow")
    passes.request("team", "quick")
    await until(lambda: "quick" in started)
    release.set()
    await until(lambda: asyncio.all_tasks() == tasks_before)
    assert started == ["slow", "quick", "slow"]


async def test_a_pass_that_raises_is_run_again_without_another_event(caplog):
    outcomes = [Outcome.GONE, OSError("the API server went away")]

    def run():
        if isinstance(outcome := outcomes.pop(), Exception):
            raise outcome
        return outcome

    Passes(lambda namespace, name: run).request("team", "smol")
    await until(lambda: not outcomes)
    assert "team/smol" in caplog.text and "the API server went away" in caplog.text
