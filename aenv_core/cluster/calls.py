"""The calls that a gateway makes to a node, and the name that each call has on the wire.

In a rolling upgrade, gateways and nodes of different releases call each other. So a method can be
renamed, but its name in `CALLS`, the order of its arguments and its keywords must stay.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Protocol

from aenv_core.interfaces.packages import Recordings
from aenv_core.interfaces.platform import Sandboxes, Templates
from aenv_core.interfaces.volumes import Volumes

Method = Callable[..., Awaitable[Any]]


class NodeControl(Protocol):
    """What a gateway can ask of a node, besides the calls of `Sandboxes` and `Templates`."""

    async def ping(self) -> None: ...

    async def reload_mode(self) -> None:
        """Read the node's mode from the catalog now, and not at the next heartbeat."""

    async def adopt(self, sandbox_id: str) -> None:
        """Take over a stored sandbox, unless another node has done so. Raises CapacityError."""

    async def release(self, sandbox_id: str) -> None:
        """Copy a paused sandbox to the store, and leave the sandbox without a node."""

    async def store_snapshot(self, snapshot_id: str) -> None:
        """Copy a snapshot to the store, where every node can read it."""

    async def note_cut_stream(self, sandbox_id: str, pid: int, position: int) -> None:
        """Keep a command's output from `position` on: its stream to the gateway broke there."""

    async def ensure_base(self, owner: str) -> None: ...

    async def read_upload(self, owner: str, upload: str) -> AsyncIterator[bytes]: ...

    async def admit_tunnel(self, sandbox_id: str) -> tuple[str, str]:
        """Returns a ticket that opens one tunnel, and the node's answer to that ticket, in hex."""

    async def admit_plain_tunnel(self, sandbox_id: str) -> tuple[str, str]:
        """`admit_tunnel` as release 0.1.0 has it, for a tunnel without TLS."""


CALLS: dict[type, dict[str, Method]] = {
    NodeControl: {
        "Peer.ping": NodeControl.ping,
        "Peer.heed": NodeControl.reload_mode,
        "Peer.take_in": NodeControl.adopt,
        "Peer.let_go": NodeControl.release,
        "Peer.store": NodeControl.store_snapshot,
        "Peer.note_cut_stream": NodeControl.note_cut_stream,
        "Peer.ensure_base": NodeControl.ensure_base,
        "Peer.read_upload": NodeControl.read_upload,
        "Peer.admit_encrypted_tunnel": NodeControl.admit_tunnel,
        "Peer.admit_tunnel": NodeControl.admit_plain_tunnel,
    },
    Sandboxes: {
        "Sandboxes.create": Sandboxes.create,
        "Sandboxes.get": Sandboxes.get,
        "Sandboxes.find": Sandboxes.find,
        "Sandboxes.ping": Sandboxes.ping,
        "Sandboxes.set_timeout": Sandboxes.set_timeout,
        "Sandboxes.set_retention": Sandboxes.set_retention,
        "Sandboxes.set_egress": Sandboxes.set_egress,
        "Sandboxes.samples": Sandboxes.samples,
        "Sandboxes.log": Sandboxes.log,
        "Sandboxes.record": Sandboxes.record,
        "Sandboxes.pause": Sandboxes.pause,
        "Sandboxes.wait_for_tier": Sandboxes.wait_for_tier,
        "Sandboxes.resume": Sandboxes.resume,
        "Sandboxes.snapshot": Sandboxes.snapshot,
        "Sandboxes.fork": Sandboxes.fork,
        "Sandboxes.rollback": Sandboxes.rollback,
        "Sandboxes.kill": Sandboxes.kill,
        "Sandboxes.set_phase": Sandboxes.set_phase,
        "Sandboxes.changes": Sandboxes.changes,
        "Sandboxes.save_volumes": Sandboxes.save_volumes,
    },
    Templates: {
        "Templates.add_tags": Templates.add_tags,
        "Templates.remove_tags": Templates.remove_tags,
        "Templates.delete": Templates.delete,
        "Templates.delete_snapshots": Templates.delete_snapshots,
        "Templates.pull": Templates.pull,
        "Templates.prefetch": Templates.prefetch,
        "Templates.register_build": Templates.register_build,
        "Templates.start_build": Templates.start_build,
        "Templates.has_upload": Templates.has_upload,
        "Templates.put_upload": Templates.put_upload,
    },
    Recordings: {"Recordings.export": Recordings.export, "Recordings.import": Recordings.import_},
    Volumes: {
        "Volumes.create": Volumes.create,
        "Volumes.stat": Volumes.stat,
        "Volumes.list_dir": Volumes.list_dir,
        "Volumes.read": Volumes.read,
        "Volumes.write": Volumes.write,
        "Volumes.make_dir": Volumes.make_dir,
        "Volumes.set_attributes": Volumes.set_attributes,
        "Volumes.remove": Volumes.remove,
    },
}
"""By interface. Gateways answer the interfaces' other methods from the catalog."""

WIRE_NAMES = {method: name for calls in CALLS.values() for name, method in calls.items()}
