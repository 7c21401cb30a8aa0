"""Real servers and sandboxes, on the VMM that `--vmm` names.

A failing test shows what its servers logged.
"""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import pytest
from e2b import Sandbox

from tests.lab.vm import is_emulated
from tests.support.client import NO_POOL, Client
from tests.support.server import Server

# Each live server, with how much of its log was there before the current test.
_SERVERS = pytest.StashKey[dict[Server, int]]()
_SHOWN_LOG_CHARACTERS = 20_000
# On the lab's one slow core, packing an image for the store takes minutes, and filling a warm pool
# would starve the test. A test that waits for the store still gets it.
_LAB_SETTINGS = NO_POOL | {"AENV_SNAPSHOTS__STORE_AFTER_SECONDS": "3600"}


@contextmanager
def _running(config: pytest.Config, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    servers = config.stash.setdefault(_SERVERS, {})
    settings = {"AENV_BACKENDS__VMM": config.getoption("vmm")}
    settings |= _LAB_SETTINGS if is_emulated() else {}
    with Server({**settings, **(env or {})}) as server:
        servers[server] = 0
        try:
            yield server
        finally:
            del servers[server]


@pytest.fixture(scope="session")
def server(pytestconfig: pytest.Config) -> Iterator[Server]:
    """The shared server, and the SDK's default. A test that stops it must start it again."""
    with _running(pytestconfig) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.env.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture
def make_server(pytestconfig: pytest.Config) -> Iterator[Callable[..., Server]]:
    """Starts a server for this test alone. The SDK's default stays the shared server."""
    with ExitStack() as stack:
        yield lambda env=None: stack.enter_context(_running(pytestconfig, env))


@pytest.fixture
def make_client(make_server: Callable[..., Server]) -> Callable[..., Client]:
    """Gives a client of a new server, which has no warm pool unless `env` asks for one."""
    return lambda env=None: Client(make_server(NO_POOL | (env or {})))


@pytest.fixture(scope="session")
def unpooled_server(pytestconfig: pytest.Config) -> Iterator[Server]:
    """A second shared server, with two workers and no warm pool. Paused sandboxes stay frozen."""
    staying_frozen = {"AENV_PAUSE__FROZEN_SECONDS": "3600", "AENV_PAUSE__COUNTED_SECONDS": "3600"}
    workers = {"AENV_WORKERS": "1" if is_emulated() else "2"}
    with _running(pytestconfig, NO_POOL | staying_frozen | workers) as server:
        yield server


@pytest.fixture
def client(unpooled_server: Server) -> Iterator[Client]:
    """A client of `unpooled_server`, which has no sandbox. Fails the test on a leak or crash."""
    client, earlier = Client(unpooled_server), len(unpooled_server.log())
    yield client
    client.kill_all()
    client.expect_machines(0)
    log = unpooled_server.log()[earlier:]
    if "Traceback" in log:
        pytest.fail(f"the server logged a crash:\n{log}")


@pytest.fixture
def sandbox(server: Server) -> Iterator[Sandbox]:
    """A new sandbox of the base template, on the shared server."""
    sandbox = Sandbox.create("base")
    yield sandbox
    sandbox.kill()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    servers = item.config.stash.get(_SERVERS, {})
    for server, earlier in servers.items():
        if report.failed and (log := server.log()[earlier:][-_SHOWN_LOG_CHARACTERS:]):
            report.sections.append((f"Log of aenv serve at {server.url}", log))
        if report.when == "teardown":
            servers[server] = len(server.log())
    return report
