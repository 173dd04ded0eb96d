"""Links between ranks carry whole messages, and tell when the other end is gone."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kvferry_engine.ranks.link import Link, readable


def test_messages_arrive_whole_even_if_empty_or_larger_than_the_sockets_buffer():
    ours, theirs = Link.pair()
    messages = [b"", bytes(range(256)) * 2**14, b"", b"last"]
    assert readable([ours, theirs], 0) == []
    with ThreadPoolExecutor(1) as sender:
        sender.map(theirs.send_bytes, messages)
        assert [ours.recv_bytes() for _ in messages] == messages

    theirs.close()
    assert readable([ours], 10) == [ours]
    with pytest.raises(EOFError):
        ours.recv_bytes()
