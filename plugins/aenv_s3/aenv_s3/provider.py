"""The `s3` store before it is opened. Only a server that uses it pays for importing boto3."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from aenv_core.interfaces.provider import Host, Provider
from aenv_core.interfaces.storage import SnapshotStore
from aenv_core.model.node import Finding
from aenv_s3.settings import S3Settings


def _open(settings: S3Settings, host: Host) -> AbstractAsyncContextManager[SnapshotStore]:
    from aenv_s3.store import open_store

    return open_store(settings)


def _probe(settings: S3Settings, host: Host) -> Sequence[Finding]:
    from aenv_s3.probe import probe

    return probe(settings)


PROVIDER = Provider(api_version=1, settings=S3Settings, open=_open, probe=_probe)
