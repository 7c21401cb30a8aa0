"""A real S3 server. The fixtures for aenv's servers are those of the end-to-end tests."""

import pytest

from tests.e2e.conftest import make_client, make_server, pytest_runtest_makereport  # noqa: F401
from tests.support.s3 import Relay, S3Server, isolate_from_aws


@pytest.fixture(scope="session")
def s3():
    """Shared by all tests. A test that kills it must start it again."""
    with pytest.MonkeyPatch.context() as patch:
        isolate_from_aws(patch)
        with S3Server() as server:
            yield server


@pytest.fixture
def bucket(s3):
    return s3.make_bucket()


@pytest.fixture
def relay(s3):
    with Relay(s3) as relay:
        yield relay
