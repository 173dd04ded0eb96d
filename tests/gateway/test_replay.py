"""The router against the real scheduler and cache, on made-up chats that no weight was chosen for."""

import json
import random
from itertools import count
from xml.etree import ElementTree

import pytest

from benchmarks.traces import __main__ as command
from benchmarks.traces.simulation import Fleet
from benchmarks.traces.trace import read


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    rng, ids, lines = random.Random(0), count(1), []
    for chat in range(200):
        seconds, history = chat * 2.0, [0]
        for _ in range(rng.randint(1, 6)):
            history = history + [next(ids) for _ in range(rng.randint(1, 6))]
            lengths = {"input_length": 512 * len(history) + 40, "output_length": 100}
            lines.append({"timestamp": 1000 * seconds, "hash_ids": [*history, next(ids)], **lengths})
            seconds += 3 + rng.expovariate(1 / 20)
    path = tmp_path_factory.mktemp("traces") / "chats.jsonl"
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def test_a_fleet_hits_like_one_pooled_cache_and_shares_the_work(path):
    trace = read(path)
    pages = trace.unique_pages // 5 // 8
    pooled = Fleet(["decode"], 8 * pages, speed=8).replay(trace)
    routed, in_turn = (Fleet(["decode"] * 8, pages, policy).replay(trace) for policy in ("cache-aware", "round-robin"))
    assert routed.hit_rate >= 0.95 * pooled.hit_rate > 2 * in_turn.hit_rate
    assert routed.busiest <= 1.25
    assert in_turn.fetched_bytes == 0


def test_with_room_for_everything_no_page_is_computed_twice(path):
    trace = read(path)
    fleet = Fleet(["prefill", "prefill", "decode", "decode"], trace.unique_pages)
    result = fleet.replay(trace)
    assert sum(result.computed_tokens) == 512 * trace.unique_pages + 40 * len(trace.arrivals)
    assert all(result.computed_tokens)
    assert not (fleet.router.coming or fleet.router.sharers or fleet.router.table["requests"].any())


def test_the_command_prints_a_table_and_labels_its_plot(path, tmp_path, capsys):
    short = tmp_path / path.name
    short.write_text("\n".join(path.read_text().splitlines()[:40]))
    command.main([str(short), "--workers", "2", "--capacity", "0.1", "--plot", str(tmp_path / "plot.svg")])
    assert "| chats | 10% | 2 |" in capsys.readouterr().out
    assert "Simulation" in "".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
