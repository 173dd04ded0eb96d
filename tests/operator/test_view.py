import itertools
from types import SimpleNamespace

import pytest

from kvferry_operator.view import View


def thing(version, kind="Pod", name="p"):
    return {"kind": kind, "metadata": {"name": name, "resourceVersion": str(version)}}


RESOURCE = thing(1, "InferenceService", "smol")


def view_of(*held):
    reads = []

    def find(kind, *_):
        reads.append(kind)
        return [manifest for manifest in held if manifest["kind"] == kind]

    return View(SimpleNamespace(find=find, get=lambda *_: RESOURCE), "team", "smol"), reads


@pytest.mark.parametrize(("last", "left"), [("MODIFIED", thing(100)), ("DELETED", None)])
def test_news_in_any_order_leaves_the_latest_and_needs_no_read(last, left):
    for news in itertools.permutations([("ADDED", thing(9)), ("MODIFIED", thing(10)), (last, thing(100))]):
        view, reads = view_of()
        for event in (("ADDED", RESOURCE), *news):
            view.see(*event)
        assert view.objects().get(("Pod", "p")) == left and not reads


def test_a_service_that_was_there_before_is_read_whole_before_its_first_pass():
    view, _ = view_of(thing(5, "Deployment", "smol-decode"))
    view.see(None, RESOURCE)
    assert ("Deployment", "smol-decode") in view.objects()


def test_what_was_deleted_while_a_watch_was_broken_is_forgotten():
    view, reads = view_of(thing(7, name="kept"))
    view.see("ADDED", RESOURCE)
    view.see("ADDED", thing(6, name="deleted"))
    view.see(None, thing(7, name="kept"))
    assert set(view.objects()) == {("InferenceService", "smol"), ("Pod", "kept")} and reads == ["Pod"]
