import random

import numpy as np
import pytest

from kvferry_gateway.index import Index
from kvferry_gateway.tables import Tables
from kvferry_protocol.directory import Update, page_records
from kvferry_protocol.keys import page_id, page_keys
from kvferry_protocol.reach import Chunked, Full, Sliding, needed_pages, resume_point

KEYS = page_keys(b"root", range(160), 16)


def publish(worker, keys, tier="device", group=0, reset=False):
    worker.apply(Update(reset, page_records({page_id(key, group): tier for key in keys})))


def test_tables_agree_with_dictionaries_as_they_grow_and_come_and_go():
    rng = np.random.default_rng(0)
    names = rng.integers(-(2**63), 2**63, 8000) & ~15
    tables, truths = Tables(), []
    for _ in range(300):
        if len(truths) < 2 or rng.random() < 0.04:
            tables.add()
            truths.append(np.zeros(len(names), int))
        number = rng.integers(len(truths))
        if rng.random() < 0.03:
            tables.remove(number)
            del truths[number]
            continue
        chosen = rng.choice(len(names), rng.integers(1, 1000), replace=False)
        truths[number][chosen] = rng.integers(0, 4, len(chosen))
        tables.put(number, names[chosen] | truths[number][chosen], np.count_nonzero(truths[number]))
        assert (truths == tables.places(slice(None), names[:, None]).T).all()


def test_a_table_grows_when_records_compete_for_the_same_slots():
    names = np.arange(1, 6) << 14 | 1 << 60
    tables = Tables()
    tables.add()
    tables.put(0, names | 2, len(names))
    assert (tables.places(slice(None), names) == 2).all()


@pytest.mark.parametrize("workers", [1, 7, 130])
@pytest.mark.parametrize(
    "reaches",
    [[Full()], [Full(), Full()], [Full(), Sliding(100)], [Sliding(8)], [Chunked(72), Full(), Sliding(48)]],
    ids=str,
)
def test_every_worker_is_matched_as_it_would_match_itself(reaches, workers):
    rng = random.Random(0)
    keys = page_keys(b"root", range(16 * 150), 16)
    index, holdings = Index(reaches, 16), []
    for _ in range(workers):
        worker, held, ends = index.add(1000), set(), rng.sample(range(151), rng.randrange(4))
        for group, reach in enumerate(reaches):
            kept = [end for end in ends if rng.random() < 0.8]
            pages = {keys[page] for end in kept for page in needed_pages(reach, end, 16)}
            publish(worker, pages, group=group)
            held |= {(key, group) for key in pages}
        holdings.append(held)
    for length in [0, 1, 150, *rng.sample(range(150), 8)]:
        points = [resume_point(reaches, keys[:length], 16, lambda *page, held=held: page in held) for held in holdings]
        assert index.match(keys[:length]).pages.tolist() == points


def test_a_match_says_which_tiers_it_is_in():
    index = Index([Full()], 16)
    first, second = index.add(100), index.add(100)
    publish(first, KEYS[:5])
    publish(first, KEYS[5:], "host")
    publish(second, KEYS, "host")
    publish(second, KEYS, "disk")
    assert [part.tolist() for part in index.match(KEYS)] == [[10, 10], [0.5, 0], [0, 1]]
    assert (first.published_pages, second.published_pages) == (10, 10)


def test_of_a_window_only_the_end_is_believed_to_be_kept():
    index = Index([Full(), Sliding(32)], 16)
    index.add(100).saw(KEYS)
    assert (index.match(KEYS).pages, index.match(KEYS[:6]).pages) == (10, 0)


def test_the_workers_word_overrides_what_the_gateway_saw():
    index = Index([Full()], 16)
    worker = index.add(100)
    publish(worker, KEYS[:2], "disk")
    worker.saw(KEYS)
    assert (index.match(KEYS).pages, index.match(KEYS[:2]).disk_share, worker.published_pages) == (10, 1, 2)
    publish(worker, KEYS[3:], None)
    assert index.match(KEYS).pages == 3
    publish(worker, [], reset=True)
    assert (index.match(KEYS).pages, worker.published_pages) == (0, 0)


def test_without_redis_a_worker_is_believed_to_keep_what_fits_and_was_used_last():
    index = Index([Full()], 16)
    worker = index.add(200)
    prompts = [page_keys(b"%d" % number, range(160), 16) for number in range(500)]
    for keys in prompts:
        worker.saw(keys)
        worker.saw(KEYS)
    held = [int(index.match(keys).pages[0]) for keys in [*prompts, KEYS]]
    assert held == sorted(held)
    assert 100 <= sum(held) <= 240


def test_a_worker_that_left_changes_nothing_for_the_others():
    index = Index([Full()], 16)
    gone, stays = index.add(100), index.add(100)
    stays.saw(KEYS[:4])
    index.remove(gone)
    gone.saw(KEYS)
    index.add(100)
    assert index.match(KEYS).pages.tolist() == [4, 0]


def test_what_redis_said_before_a_long_outage_ages_like_what_was_seen():
    index = Index([Full()], 16)
    worker = index.add(200)
    publish(worker, KEYS)
    worker.apply(Update(False, page_records({}), lapsed=True))
    assert index.match(KEYS).pages[0] == len(KEYS)
    for number in range(50):
        worker.saw(page_keys(b"%d" % number, range(160), 16))
    assert index.match(KEYS).pages[0] == 0
