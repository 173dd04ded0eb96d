"""Reads replies as a client would."""

import base64
import json
from collections import defaultdict
from itertools import pairwise

import numpy as np


def events(response):
    *lines, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(line.removeprefix("data: ")) for line in lines if not line.startswith(":")]


def choices(response):
    """A reply's choices in order. A stream's are put together from its events."""
    if response.headers["content-type"] == "application/json":
        return response.json()["choices"]
    whole = {}
    for event in events(response):
        for choice in event["choices"]:
            index = choice.pop("index")
            assert not whole.get(index, {}).get("finish_reason")
            whole[index] = _added(whole.get(index), choice)
    return [{"index": index} | whole[index] for index in sorted(whole)]


def _added(old, new):
    if old is None or new is None:
        return new if old is None else old
    if isinstance(old, dict):
        return {key: _added(old.get(key), new.get(key)) for key in old | new}
    return old + new


def captured(response, kind):
    """For each choice in order, the position of its first row and its rows. A stream's pieces must adjoin."""
    whole = response.headers["content-type"] == "application/json"
    pieces, finished = defaultdict(list), set()
    for document in [response.json()] if whole else events(response):
        for choice in document["choices"]:
            assert choice["index"] not in finished
            if choice["finish_reason"]:
                finished.add(choice["index"])
            if field := choice.get(kind):
                assert list(field) == ["start", "shape", "dtype", "data"]
                rows = np.frombuffer(base64.b64decode(field["data"], validate=True), field["dtype"])
                pieces[choice["index"]].append((field["start"], rows.reshape(field["shape"])))
    assert pieces.keys() == finished
    for each in pieces.values():
        assert all(start + len(rows) == following for (start, rows), (following, _) in pairwise(each))
    return [(each[0][0], np.concatenate([rows for _, rows in each])) for _, each in sorted(pieces.items())]
