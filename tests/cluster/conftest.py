"""Real clusters. A failing test shows what their servers logged.

The SDK's threads stay in the network in which they began, so these share no process with others.
"""

from contextlib import ExitStack, contextmanager

import pytest

from tests.support.client import NO_POOL
from tests.support.cluster import QUICK, Cluster, open_site
from tests.support.s3 import isolate_from_aws

_CLUSTERS = pytest.StashKey[list[Cluster]]()
_SHOWN_LOG_CHARACTERS = 6000


@pytest.fixture(scope="session")
def site():
    with pytest.MonkeyPatch.context() as patch:
        isolate_from_aws(patch)
        patch.setenv("no_proxy", "*")
        with open_site() as site:
            yield site


@pytest.fixture(scope="session")
def open_cluster(site, pytestconfig):
    """At its end, no server may have logged a crash."""
    live = pytestconfig.stash.setdefault(_CLUSTERS, [])

    @contextmanager
    def open_cluster(nodes, gateways, env=None):
        with Cluster(site, nodes, gateways, QUICK | NO_POOL | (env or {})) as cluster:
            live.append(cluster)
            try:
                yield cluster
            finally:
                live.remove(cluster)
            for server in cluster.servers:
                assert "Traceback" not in server.log(), server.log()

    return open_cluster


@pytest.fixture
def make_cluster(open_cluster):
    with ExitStack() as stack:
        yield lambda *shape, env=None: stack.enter_context(open_cluster(*shape, env))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        for cluster in item.config.stash.get(_CLUSTERS, []):
            for server in cluster.servers:
                title = f"Log of aenv {server.subcommand} at {server.url}"
                report.sections.append((title, server.log()[-_SHOWN_LOG_CHARACTERS:]))
    return report
