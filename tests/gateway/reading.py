"""Reads replies as a client would."""

import json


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
