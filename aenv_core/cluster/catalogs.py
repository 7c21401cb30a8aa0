"""Opens the cluster's catalog."""

from contextlib import AbstractAsyncContextManager

from aenv_core.catalog.database import Catalog
from aenv_core.settings.cluster import ClusterSettings


def patience_seconds(settings: ClusterSettings) -> float:
    """How long a request waits for the catalog, or for a node that restarts."""
    return settings.lost_seconds / 4


def open_cluster_catalog(
    settings: ClusterSettings, connections: int = 1
) -> AbstractAsyncContextManager[Catalog]:
    # Imported late, since a single node has no use for the driver.
    from aenv_core.catalog.postgres import open_shared_catalog

    assert settings.catalog_url
    url = settings.catalog_url.get_secret_value()
    return open_shared_catalog(url, patience_seconds(settings), connections)
