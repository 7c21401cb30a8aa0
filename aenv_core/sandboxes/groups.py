"""Checks a request for a group, and turns its members' templates into one snapshot."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from ipaddress import ip_address

from aenv_core.guest.processes import check_variables
from aenv_core.machines.group_start import NewGroup
from aenv_core.machines.pool import Pool
from aenv_core.model.errors import InvalidRequestError
from aenv_core.model.group import MAX_MEMBERS, Group, GroupRequest, Layout, Mount, Sidecar
from aenv_core.model.machine import Resources
from aenv_core.model.snapshot import Snapshot, member_role
from aenv_core.templates.service import TemplateService

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
_MAX_HOSTNAME, _MAX_PATH = 64, 1024
_MAX_MOUNTS, _MAX_NAMES = 64, 256
_MAX_TMPFS_BYTES = 1 << 50
_SHM = "/dev/shm"
_SYSTEM_FOLDERS = ("dev", "proc", "sys")


@dataclass(eq=False, repr=False)
class GroupPlanner:
    _templates: TemplateService
    _pool: Pool

    async def plan(
        self, owner: str, request: GroupRequest, main: Snapshot, size: Resources, held: ExitStack
    ) -> tuple[Snapshot, NewGroup]:
        """The group's snapshot, which keeps all members' files for as long as the group runs."""
        instances = self._pool.instances
        templates, sidecars = [instances.restorable(_no_group(main), size)], []
        for asked in request.sidecars:
            build, template = await self._templates.resolve(owner, asked.template)
            if template.volumes:
                raise InvalidRequestError(
                    "only a group's main member can be a snapshot with volumes"
                )
            own = self._pool.admission.shape(build.resources, asked.cpus, asked.memory_mb)
            template = await self._templates.for_size(owner, _no_group(template), own, held)
            templates.append(instances.restorable(template, own))
            named = build.template.id, build.template.name, build.id
            sidecars.append(Sidecar(asked.layout, *named, own, dict(asked.env)))
        fillers = {}
        for volume, upload in request.uploads.items():
            if not await self._templates.has_upload(owner, upload):
                raise InvalidRequestError(f"the files of the volume {volume} were not uploaded")
            fillers[volume] = partial(self._templates.copy_upload, owner, upload)
        whole = replace(
            templates[0],
            files={
                member_role(index, role): file
                for index, template in enumerate(templates)
                for role, file in template.files.items()
            },
            host_oom_kills=sum(template.host_oom_kills for template in templates),
            group=Group(request.main, tuple(sidecars)),
            sidecar_starts=tuple(template.start for template in templates[1:]),
        )
        snapshot = await instances.snapshots.add(owner, whole, {}, held, parents=[main.id])
        return snapshot, NewGroup(templates, fillers)


def _no_group(snapshot: Snapshot) -> Snapshot:
    if snapshot.group:
        raise InvalidRequestError("a group's snapshot cannot be one member of a group")
    return snapshot


def check_group(request: GroupRequest, max_sandboxes: int) -> None:
    layouts = [request.main, *(sidecar.layout for sidecar in request.sidecars)]
    if len(layouts) > (most := min(MAX_MEMBERS, max_sandboxes)):
        raise InvalidRequestError(f"a group on this node has at most {most} members")
    _require_distinct((layout.name for layout in layouts), "members have the name")
    for sidecar in request.sidecars:
        check_variables(sidecar.env)
    for layout in layouts:
        try:
            _check_network(layout, layouts)
            check_mounts(layout.mounts)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"in the member {layout.name[:80]!r}: {error}") from None
    mounted = {mount.volume for layout in layouts for mount in layout.mounts}
    for volume in request.uploads.keys() - mounted:
        raise InvalidRequestError(f"no member mounts the volume {volume[:80]!r}")


def _require_distinct(values: Iterable[str], what: str) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise InvalidRequestError(f"{count} {what} {value[:80]!r}")


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InvalidRequestError(f"{name[:80]!r} is no name of letters, digits, '_', '.' and '-'")


def _check_network(layout: Layout, layouts: Sequence[Layout]) -> None:
    hostname = layout.name if layout.hostname is None else layout.hostname
    aliases = [alias for names in layout.networks.values() for alias in names]
    addresses = [address for each in layout.extra_hosts.values() for address in each]
    names = [layout.name, hostname, *layout.networks, *aliases, *layout.extra_hosts]
    if len(names) + len(addresses) > _MAX_NAMES:
        raise InvalidRequestError(f"it has over {_MAX_NAMES} networks, names and addresses")
    for name in names:
        _check_name(name)
    if len(hostname) > _MAX_HOSTNAME:
        raise InvalidRequestError(f"a host name has at most {_MAX_HOSTNAME} characters")
    for address in addresses:
        try:
            ip_address(address.replace("%", "!"))  # a scope could hold any text
        except ValueError:
            raise InvalidRequestError(f"{address[:80]!r} is no IP address") from None
    if (owner := layout.shares_network_of) is not None:
        if layout.networks:
            raise InvalidRequestError("a member that shares another's network has none of its own")
        if not any(each.name == owner and each.shares_network_of is None for each in layouts):
            raise InvalidRequestError(f"{owner[:80]!r} is no member with a network of its own")


def _is_plain(path: str) -> bool:
    is_normal = posixpath.normpath(path) == path and not path.startswith("//")
    return is_normal and path != "/" and path.isprintable() and len(path.encode()) <= _MAX_PATH


def check_mounts(mounts: Sequence[Mount]) -> None:
    if len(mounts) > _MAX_MOUNTS:
        raise InvalidRequestError(f"it has over {_MAX_MOUNTS} mounts")
    _require_distinct((mount.path for mount in mounts), "mounts have the path")
    for mount in mounts:
        if not (mount.path.startswith("/") and _is_plain(mount.path)):
            raise InvalidRequestError(f"{mount.path[:80]!r} is no plain path below /")
        if mount.path.split("/")[1] in _SYSTEM_FOLDERS and (mount.volume or mount.path != _SHM):
            raise InvalidRequestError(f"nothing can be mounted at {mount.path}")
        if mount.volume is not None:
            _check_name(mount.volume)
            if mount.subpath and not _is_plain(f"/{mount.subpath}"):
                raise InvalidRequestError(f"{mount.subpath[:80]!r} is no plain path in a volume")
        if mount.size_bytes is not None and not 0 < mount.size_bytes <= _MAX_TMPFS_BYTES:
            raise InvalidRequestError(f"the size of {mount.path} is out of range")
        if not 0 <= mount.mode <= 0o7777:
            raise InvalidRequestError(f"the mode of {mount.path} is out of range")
