from collections import Counter

from kvferry_gateway import index as index_module
from kvferry_gateway.index import PageIndex
from kvferry_gateway.routing import Candidate, choose_decode, choose_prefill
from kvferry_protocol.directory import Update
from kvferry_protocol.keys import page_id, page_keys
from kvferry_protocol.reach import Full, Sliding

KEYS = page_keys(b"root", range(160), 16)


def candidate(held=0, expected=None, queued=0, requests=0):
    return Candidate(held, held if expected is None else expected, queued, requests)


def test_a_cached_prefix_outweighs_a_little_load():
    assert choose_decode(2048, {"idle": candidate(), "warm": candidate(2000, requests=4)}) == "warm"
    assert choose_decode(2048, {"busy": candidate(16, requests=1), "idle": candidate()}) == "idle"


def test_a_hot_prefix_spreads_evenly():
    load = Counter(a=1)
    for _ in range(399):
        candidates = {name: candidate(2048 if load[name] else 0, requests=load[name]) for name in "abcd"}
        load[choose_decode(2080, candidates)] += 1
    assert load == dict.fromkeys("abcd", 100)


def test_prefill_is_chosen_by_cache_and_queue():
    workers = {"queued": candidate(queued=9000), "cold": candidate(), "warm": candidate(512, queued=100)}
    assert choose_prefill(1024, candidate(), workers, "auto") == "warm"
    assert choose_prefill(1024, candidate(), workers | {"warm": candidate(512, queued=9000)}, "auto") == "cold"


def test_decode_computes_a_short_remainder_unless_told_otherwise():
    warm = {"prefill": candidate(2000)}
    assert choose_prefill(2048, candidate(2000), warm, "auto") is None
    assert choose_prefill(2048, candidate(2000), warm, "always") == "prefill"
    assert choose_prefill(2048, candidate(0, expected=2000), warm, "auto") == "prefill"
    assert choose_prefill(2048, candidate(), warm, "never") is None
    assert choose_prefill(2048, candidate(), {}, "always") is None


def test_prefill_does_not_redo_a_long_history_for_one_new_message():
    assert choose_prefill(4300, candidate(4000), {"prefill": candidate()}, "auto") is None
    assert choose_prefill(4300, candidate(4000), {"prefill": candidate(3900)}, "auto") == "prefill"


def test_a_hit_needs_every_groups_pages():
    index = PageIndex([Full(), Sliding(32)], 16)
    index.apply(Update(True, [page_id(key, 0) for key in KEYS] + [page_id(key, 1) for key in KEYS[4:6]], []))
    assert (index.held_tokens(KEYS), index.held_tokens(KEYS[:5])) == (96, 0)
    index.apply(Update(False, [], [page_id(KEYS[1], 0)]))
    assert index.held_tokens(KEYS) == 0


def test_of_a_window_only_the_end_is_believed_to_be_kept():
    index = PageIndex([Full(), Sliding(32)], 16)
    index.saw(KEYS)
    assert (index.held_tokens(KEYS), index.held_tokens(KEYS[:6])) == (160, 0)


def test_the_workers_word_overrides_what_the_gateway_saw():
    index = PageIndex([Full()], 16)
    index.saw(KEYS)
    index.apply(Update(False, [], [page_id(KEYS[3], 0)]))
    assert index.held_tokens(KEYS) == 48
    index.apply(Update(True, [], []))
    assert index.held_tokens(KEYS) == 0


def test_pages_are_expected_while_any_request_wants_them():
    index = PageIndex([Full()], 16)
    index.expect(KEYS)
    index.expect(KEYS[:4])
    assert (index.held_tokens(KEYS), index.expected_tokens(KEYS)) == (0, 160)
    index.stop_expecting(KEYS)
    assert index.expected_tokens(KEYS) == 64
    index.stop_expecting(KEYS[:4])
    assert index.expected_tokens(KEYS) == 0


def test_without_redis_the_ends_of_old_prompts_are_forgotten_first(monkeypatch):
    monkeypatch.setattr(index_module, "MAX_SEEN_PAGES", 14)
    index, newer = PageIndex([Full()], 16), page_keys(b"other", range(160), 16)
    index.saw(KEYS)
    index.saw(newer)
    assert (index.held_tokens(KEYS), index.held_tokens(newer)) == (64, 160)
