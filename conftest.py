"""Which tests a run of pytest takes. docs/testing.md describes the suites and the markers."""

from collections.abc import Generator

import pytest

from aenv_core.importing import importing

# Every test in these folders gets the marker.
FOLDER_MARKERS = {
    "plugins/aenv_container/tests/": "needs_host",
    "tests/fuzz/": "needs_host",
    "tests/unit/images/": "needs_host",
    "tests/unit/network/": "needs_host",
    "tests/unit/snapshots/": "needs_host",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--vmm",
        choices=["container", "firecracker"],
        default="container",
        help="the VMM of the servers that the fixtures of tests/e2e start",
    )


def pytest_configure(config: pytest.Config) -> None:
    """A bare `pytest` runs the fast suite. A test named by its path runs whatever its markers."""
    if config.args_source is config.ArgsSource.TESTPATHS and not config.option.markexpr:
        config.option.markexpr = "not needs_host and not slow"


@pytest.hookimpl(wrapper=True)
def pytest_collection() -> Generator[None, object, object]:
    with importing():
        return (yield)


def pytest_itemcollected(item: pytest.Item) -> None:
    for folder, marker in FOLDER_MARKERS.items():
        if item.nodeid.startswith(folder):
            item.add_marker(marker)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    def suits_the_vmm(item: pytest.Item) -> bool:
        marker = item.get_closest_marker("only_on")
        return not marker or marker.args[0] == config.getoption("vmm")

    config.hook.pytest_deselected(items=[item for item in items if not suits_the_vmm(item)])
    items[:] = filter(suits_the_vmm, items)
