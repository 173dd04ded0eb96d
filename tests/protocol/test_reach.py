import random

from kvferry_protocol.reach import Chunked, Full, Sliding, needed_pages, resume_point


def test_the_resume_point_is_the_longest_prefix_at_which_no_group_lacks_a_page():
    for seed in range(2000):
        dice = random.Random(seed)
        reaches = dice.sample([Full(), Sliding(dice.randint(1, 20)), Chunked(dice.randint(1, 20))], dice.randint(1, 3))
        keys = list(range(dice.randint(0, 14)))
        held = {(key, group) for key in keys for group in range(3) if dice.random() < 0.88}
        expected = max(
            point
            for point in range(len(keys) + 1)
            if all(
                (position // 4, group) in held
                for group, reach in enumerate(reaches)
                for position in range(reach.first_visible(point * 4), point * 4)
            )
        )
        assert resume_point(reaches, keys, 4, lambda *page, held=held: page in held) == expected


def test_most_pages_bounds_what_any_run_of_tokens_can_see():
    for reach in [Full(), *(kind(size) for kind in (Sliding, Chunked) for size in range(1, 14))]:
        for in_flight in (1, 2, 5, 8):
            spans = [-(-(start + in_flight) // 4) - reach.first_visible(start) // 4 for start in range(61 - in_flight)]
            assert max(spans) <= reach.most_pages(60, in_flight, 4) <= max(spans) + 1


def test_a_window_needs_its_trailing_pages_and_a_chunk_its_own():
    assert needed_pages(Sliding(32), 10, 16) == range(8, 10)
    assert needed_pages(Chunked(64), 10, 16) == range(8, 10)
    assert not needed_pages(Chunked(64), 8, 16)
