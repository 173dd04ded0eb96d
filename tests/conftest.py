"""With CI set, a skipped test is a failed one, so that a missing program cannot turn a run green.

The one exception is a test whose reason for skipping is that it needs a GPU.
"""

import os

import pytest


def _refuse_skip(report):
    if os.environ.get("CI") and report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else str(report.longrepr)
        if "GPU" not in reason:
            report.outcome = "failed"
            report.longrepr = f"CI is set, so this may not be skipped. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `-n 2 --dist loadgroup`, keep together the tests that share a fleet, a cluster or a module's fixtures."""
    for item in items:
        folder = item.path.parent.name
        group = folder if folder in ("fleet", "operator") else f"{folder}-{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a tiny random model, and the same model in transformers."""
    from tests.tiny_models import save_tiny_model  # here, so that tests without a model do not wait for torch

    folder = tmp_path_factory.mktemp("tiny-llama")
    return folder, save_tiny_model(folder)
