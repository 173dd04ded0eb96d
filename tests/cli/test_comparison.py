from xml.etree import ElementTree

import pytest

from benchmarks.client import BenchmarkError
from benchmarks.results import LLAMA, SPLIT, VLLM, Figure, Measure, Results, load, plot, table


def figure(unit, ours, target=2):
    return Figure(Measure("Work", unit, target), {SPLIT: [ours], LLAMA: [10, 20, 90], VLLM: [40]})


def test_a_ratio_is_against_the_better_peer_for_rates_and_for_times():
    assert "60.0 (1.50x)" in table([figure("tokens/s", 60)])
    assert "2x: missed" in table([figure("tokens/s", 60)])
    assert "5.00 (4.00x)" in table([figure("ms", 5)])
    assert "2x: met" in table([figure("ms", 5)])


def test_a_peer_that_failed_is_shown_as_failed():
    partial = Figure(Measure("Work", "tokens/s", 2), {SPLIT: [30], LLAMA: [10]}, errors={VLLM: "it did not start"})
    assert [cell.strip() for cell in table([partial]).splitlines()[2].split("|")[2:5]] == [
        "30.0 (3.00x)",
        "10.0",
        "failed",
    ]


def test_a_later_run_replaces_rows_of_the_same_model_only(tmp_path):
    for name, model, ours in [("a", "<one>", 60), ("b", "<one>", 100), ("c", "two", 1)]:
        Results(model, 2, "standard", 1, "0", [figure("tokens/s", ours)]).save(tmp_path / name)
    merged = load([tmp_path / "a.json", tmp_path / "b.json"])
    assert [row.ratio(SPLIT) for row in merged.figures] == [2.5]
    assert "2.50x, 100 tokens/s" in ElementTree.fromstring(plot(merged)).itertext()
    with pytest.raises(BenchmarkError, match="different models"):
        load([tmp_path / "a.json", tmp_path / "c.json"])
