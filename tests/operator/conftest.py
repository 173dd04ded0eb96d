import itertools

import pytest

from tests.operator.kube import control_plane_in, need

_NUMBERS = itertools.count()


@pytest.fixture(scope="package")
def control_plane(tmp_path_factory):
    need("kube-apiserver")
    with control_plane_in(tmp_path_factory.mktemp("cluster")) as system:
        yield system


@pytest.fixture
def kube(control_plane):
    """A namespace of the test's own, which admits only pods that meet the `restricted` level."""
    namespace = control_plane.new_namespace(f"test-{next(_NUMBERS)}")
    yield namespace
    namespace("delete", "kvf", "--all", "--wait=false")
