"""Registers a node in the cluster's catalog, before the node touches any sandbox."""

import asyncio
import json
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from aenv_core.catalog import nodes, stored
from aenv_core.catalog.database import Catalog
from aenv_core.catalog.keys import CATALOG_KEY
from aenv_core.catalog.postgres import connection_options
from aenv_core.cluster.catalogs import open_cluster_catalog
from aenv_core.cluster.reports import PULSE, TRAITS, Pulse, Traits
from aenv_core.durable import write_file
from aenv_core.ids import new_id
from aenv_core.interfaces.provider import Host
from aenv_core.interfaces.storage import SnapshotStore
from aenv_core.model.errors import ConflictError, SetupError
from aenv_core.node import NodeRegistration
from aenv_core.sandboxes.lease import Lease
from aenv_core.settings.cluster import NODE_NAME, ClusterSettings
from aenv_core.snapshots.collector import require_own_store

_IDENTITY_FILE = "node.json"


@dataclass(frozen=True)
class Membership:
    """What a node knows of its place in the cluster once it has joined."""

    registration: NodeRegistration
    home_id: str
    """Tells this node from another that has been given its name."""
    traits: Traits
    state: nodes.RecordedState


def _identity(settings: ClusterSettings, home: Path) -> tuple[str, str]:
    """The node's name and home id. The home keeps both: a container's host name can change."""
    path = home / _IDENTITY_FILE
    try:
        record = json.loads(path.read_bytes())
        name, home_id = record["name"], record["home"]
    except FileNotFoundError:
        name = settings.node_name or socket.gethostname()
        if not NODE_NAME.fullmatch(name):
            raise SetupError(f"{name!r} cannot name a node: set cluster.node_name") from None
        return name, new_id()
    except (ValueError, LookupError, TypeError):
        raise SetupError(f"{path} is damaged: restore it, or remove it to join anew") from None
    if settings.node_name not in (None, name):
        raise SetupError(
            f"this home is the node {name!r}, and cluster.node_name is {settings.node_name!r}: "
            f"to rename it, drain it first, and remove {path}"
        )
    return name, home_id


def _address(settings: ClusterSettings, listener: socket.socket) -> str:
    """Where gateways reach this node: by default, the address from which it reaches the catalog."""
    if settings.address:
        return settings.address
    host, port = listener.getsockname()[:2]
    if host in ("0.0.0.0", "::"):
        assert settings.catalog_url
        server = connection_options(settings.catalog_url.get_secret_value()).get("host", "")
        host = _source_towards(server.partition(",")[0], listener.family)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _source_towards(server: str, family: socket.AddressFamily) -> str:
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((server, 1))  # this only chooses a route
        host: str = probe.getsockname()[0].removeprefix("::ffff:")
        return host
    raise SetupError("cannot tell where gateways reach this node: set cluster.address")


async def _require_shared_store(catalog: Catalog, store: SnapshotStore) -> None:
    if await catalog.run(stored.has_stored_anything) and not await store.exists(CATALOG_KEY):
        raise SetupError(
            "this node's snapshot store is not the cluster's: "
            "give all nodes the same bucket, or the same shared folder"
        )
    try:
        await require_own_store(catalog, store)
    except ConflictError as error:
        raise SetupError(
            "the snapshot store belongs to another catalog: to move its content to this cluster, "
            "run `aenv catalog rebuild`; otherwise give this node the cluster's store"
        ) from error


@asynccontextmanager
async def join(
    settings: ClusterSettings, host: Host, store: SnapshotStore, listener: socket.socket
) -> AsyncIterator[Membership]:
    home = host.home
    name, home_id = _identity(settings, home)
    async with open_cluster_catalog(settings) as catalog, open_cluster_catalog(settings) as urgent:
        await _require_shared_store(catalog, store)
        address = await asyncio.to_thread(_address, settings, listener)
        traits = Traits(address, settings.heartbeat_seconds, settings.lost_seconds)
        lease = Lease(settings.heartbeat_seconds, settings.lost_seconds, host.worker)
        reports = PULSE.dump_json(Pulse(time.time())).decode(), TRAITS.dump_json(traits).decode()
        record = json.dumps({"name": name, "home": home_id}).encode()
        if is_new := not (home / _IDENTITY_FILE).exists():
            await asyncio.to_thread(write_file, home / _IDENTITY_FILE, record, replace=False)
        try:
            state = await catalog.run(nodes.join, name, home_id, *reports)
        except ConflictError as error:
            if is_new:  # or the file would forbid a second try under another name
                (home / _IDENTITY_FILE).unlink()
            raise SetupError(str(error)) from error
        yield Membership(NodeRegistration(name, catalog, urgent, lease), home_id, traits, state)


@asynccontextmanager
async def join_beside_main(
    settings: ClusterSettings, host: Host
) -> AsyncIterator[NodeRegistration]:
    """For another worker, once the main one has joined."""
    name, _ = _identity(settings, host.home)
    lease = Lease(settings.heartbeat_seconds, settings.lost_seconds, host.worker)
    async with open_cluster_catalog(settings) as catalog, open_cluster_catalog(settings) as urgent:
        yield NodeRegistration(name, catalog, urgent, lease)
