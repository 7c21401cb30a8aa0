"""A pytest plugin with which a lab that froze goes on where it was."""

import os

import pytest

# Variables: the file to which passed tests are added, and what it held before the freeze.
RECORD, PASSED = "LAB_RECORD", "LAB_PASSED"


def pytest_collection_modifyitems(config, items):
    passed = os.environ.get(PASSED, "").splitlines()
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
    items[:] = [item for item in items if item.nodeid not in passed]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    result = yield
    if RECORD in os.environ:
        if item.session.testsfailed:
            item.session.shouldfail = "stopping, since a freeze would lose this failure's report"
        else:
            with open(os.environ[RECORD], "a") as record:
                print(item.nodeid, file=record)
    return result
