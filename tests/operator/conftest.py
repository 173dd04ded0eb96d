import itertools
import os

import pytest

from tests.operator.kube import CHECKOUT, Kube, need, run

_NUMBERS = itertools.count()


@pytest.fixture(scope="package")
def control_plane(tmp_path_factory):
    """A control plane with no node, on which the chart is installed. The chart's own pod stays pending."""
    need("kube-apiserver")
    folder = tmp_path_factory.mktemp("cluster")
    script, env = CHECKOUT / "tests/cluster/cluster.sh", os.environ | {"CLUSTER_DIR": str(folder)}
    try:
        run(script, "up", env=env)
        system = Kube(folder).new_namespace("kvferry-system")
        system.install_chart()
        yield system
    finally:
        run(script, "down", env=env)


@pytest.fixture
def kube(control_plane):
    """A namespace of the test's own, which admits only pods that meet the `restricted` level."""
    namespace = control_plane.new_namespace(f"test-{next(_NUMBERS)}")
    yield namespace
    namespace("delete", "kvf", "--all", "--wait=false")
