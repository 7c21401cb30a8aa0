"""The life of a sandbox: from create to its kill, expiry or loss, across restarts of the server."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from aenv_core.catalog import sandboxes as queries
from aenv_core.catalog.database import Catalog
from aenv_core.catalog.sandboxes import PlacedSandbox
from aenv_core.guest.processes import check_variables
from aenv_core.host.tasks import Tasks
from aenv_core.ids import new_id
from aenv_core.model.errors import AenvError, InvalidRequestError, SandboxNotFoundError
from aenv_core.model.machine import Resources
from aenv_core.model.sandbox import LifecycleEvent, Sandbox, SandboxRequest, SandboxState
from aenv_core.model.snapshot import Snapshot
from aenv_core.model.template import Build
from aenv_core.sandboxes.admission import Admission
from aenv_core.sandboxes.instance import Instance
from aenv_core.sandboxes.instances import Instances
from aenv_core.sandboxes.pool import Pool
from aenv_core.sandboxes.running import Running
from aenv_core.sandboxes.scripts import start_template
from aenv_core.settings.schema import Settings

_CLOSING_SECONDS = 5
_MAX_LABELS = 65536

logger = logging.getLogger(__name__)

Resolve = Callable[[str, str], Awaitable[tuple[Build, Snapshot]]]


class SandboxService:
    def __init__(
        self,
        settings: Settings,
        node: str,
        catalog: Catalog,
        instances: Instances,
        admission: Admission,
        resolve: Resolve,
        notify: Callable[[LifecycleEvent], None],
    ) -> None:
        self._settings = settings
        self._node = node
        self._catalog = catalog
        self._instances = instances
        self._admission = admission
        self._resolve = resolve
        self._notify = notify
        self._running: dict[str, Running] = {}
        self._starting = 0
        self._tasks = Tasks()
        self._pool = Pool(settings.pool, self._boot, instances.end, self._has_room)

    async def recover(self) -> None:
        recorded = await self._catalog.run(queries.on_node, self._node)
        found = await self._instances.recover(recorded)
        for placed in recorded:
            if instance := found.get(placed.machine_id):
                self._admit(placed.sandbox, instance)
            else:
                logger.warning("Sandbox %s ended while no server ran", placed.sandbox.id)
                await self._catalog.run(queries.remove, placed.sandbox.id)
                self._announce(replace(placed.sandbox, state=SandboxState.ENDED), "it was lost")

    async def aclose(self) -> None:
        """Sandboxes run on, for the next server to find."""
        await self._pool.aclose()
        for running in self._running.values():
            running.instance.disconnect(AenvError("the server is stopping"))
            if running.expiry:
                running.expiry.cancel()
        await self._tasks.aclose(_CLOSING_SECONDS)

    async def create(self, owner: str, request: SandboxRequest) -> Sandbox:
        lifetime = self._lifetime(request.timeout_seconds)
        check_variables(request.env)
        if sum(len(key) + len(value) + 1 for key, value in request.labels.items()) > _MAX_LABELS:
            raise InvalidRequestError(f"the metadata exceeds {_MAX_LABELS} characters")
        build, snapshot = await self._resolve(owner, request.template)
        resources = self._admission.shape(build.resources, request.cpus, request.memory_mb)
        while refusal := self._admission.refusal(snapshot, resources, self._count):
            if not self._pool.shrink(0):
                raise refusal
            await self._instances.wait_for_endings()
        self._starting += 1
        try:
            instance = await self._pool.take(snapshot, resources)
            self._pool.shrink(self._settings.sandboxes.max_count - self._count)
            now = datetime.now(UTC)
            sandbox = Sandbox(
                id=new_id(),
                owner=owner,
                node=self._node,
                state=SandboxState.RUNNING,
                template_id=build.template.id,
                template_name=build.template.name,
                build_id=build.id,
                resources=resources,
                labels=dict(request.labels),
                env=dict(request.env),
                egress=request.egress,
                access_token=secrets.token_hex(32),
                started_at=now,
                expires_at=now + lifetime,
            )
            await self._record(sandbox, instance)
        finally:
            self._starting -= 1
        self._announce(sandbox)
        self._admit(sandbox, instance)
        return sandbox

    async def _record(self, sandbox: Sandbox, instance: Instance) -> None:
        placed = PlacedSandbox(sandbox, instance.id, instance.slot.index, instance.snapshot.id)
        try:
            await self._instances.network.set_egress(instance.slot, sandbox.egress)
            await self._catalog.run(queries.add, placed)
        except BaseException:
            self._instances.end(instance)
            self._tasks.spawn(self._catalog.run(queries.remove, sandbox.id))
            raise

    @property
    def _count(self) -> int:
        return len(self._running) + self._starting

    def _has_room(self, snapshot: Snapshot, resources: Resources, pooled: int) -> bool:
        return not self._admission.refusal(snapshot, resources, self._count + pooled)

    async def _boot(self, snapshot: Snapshot, resources: Resources) -> Instance:
        instance = await self._instances.boot(snapshot, resources)
        try:
            seconds = self._settings.templates.ready_timeout_seconds
            await start_template(instance.guest, snapshot.start, seconds)
        except BaseException:
            self._instances.end(instance)
            raise
        return instance

    def _admit(self, sandbox: Sandbox, instance: Instance) -> None:
        running = self._running[sandbox.id] = Running(sandbox, instance)

        def lose(cause: str) -> None:
            logger.warning("Sandbox %s ended: %s", sandbox.id, cause)
            self._end_unasked(running, cause)

        instance.on_lost = lose
        self._schedule_expiry(running)
        if instance.lost:
            lose(instance.lost)

    def _lifetime(self, seconds: float) -> timedelta:
        longest = self._settings.sandboxes.max_timeout_seconds
        if not 0 <= seconds <= longest:
            raise InvalidRequestError(f"the timeout must be from 0 to {longest} seconds")
        return timedelta(seconds=seconds)

    def _schedule_expiry(self, running: Running) -> None:
        if running.expiry:
            running.expiry.cancel()
        left = (running.record.expires_at - datetime.now(UTC)).total_seconds()
        loop = asyncio.get_running_loop()
        running.expiry = loop.call_later(left, self._end_unasked, running, "its timeout passed")

    def _owned(self, owner: str, sandbox_id: str) -> Running:
        running = self._running.get(sandbox_id)
        if not running or running.record.owner != owner:
            raise SandboxNotFoundError(sandbox_id)
        return running

    async def get(self, owner: str, sandbox_id: str) -> Sandbox:
        return self._owned(owner, sandbox_id).record

    async def list(self, owner: str) -> Sequence[Sandbox]:
        owned = (sandbox for sandbox in self.local() if sandbox.owner == owner)
        return sorted(owned, key=lambda sandbox: sandbox.started_at, reverse=True)

    def local(self) -> Sequence[Sandbox]:
        return [running.record for running in self._running.values()]

    async def enter(self, sandbox_id: str) -> Running:
        if running := self._running.get(sandbox_id):
            return running
        raise SandboxNotFoundError(sandbox_id)

    async def set_timeout(
        self, owner: str, sandbox_id: str, seconds: float, *, extend_only: bool = False
    ) -> Sandbox:
        expires_at = datetime.now(UTC) + self._lifetime(seconds)
        running = self._owned(owner, sandbox_id)
        return await self._tasks.finish(self._move_expiry(running, expires_at, extend_only))

    async def _move_expiry(self, running: Running, to: datetime, extend_only: bool) -> Sandbox:
        async with running.changing:
            if not extend_only or to > running.record.expires_at:
                await self._catalog.run(queries.set_expiry, running.record.id, to)
                running.record = replace(running.record, expires_at=to)
            if running.has_ended:
                raise SandboxNotFoundError(running.record.id)
            self._schedule_expiry(running)
            return running.record

    async def kill(self, owner: str, sandbox_id: str) -> None:
        self._end(self._owned(owner, sandbox_id), "it was killed")
        await self._tasks.finish(self._forget(sandbox_id))

    def _end_unasked(self, running: Running, cause: str) -> None:
        if not running.has_ended:
            self._end(running, cause)
            self._tasks.spawn(self._forget(running.record.id))

    def _end(self, running: Running, cause: str) -> None:
        del self._running[running.record.id]
        running.record = replace(running.record, state=SandboxState.ENDED)
        if running.expiry:
            running.expiry.cancel()
        running.announce_end()
        self._instances.end(running.instance, SandboxNotFoundError(running.record.id, cause))
        self._announce(running.record, cause)

    async def _forget(self, sandbox_id: str) -> None:
        """A kill must work on a full disk. The next start removes a row that has no machine."""
        try:
            await self._catalog.run(queries.remove, sandbox_id)
        except AenvError as error:
            logger.warning("Cannot record the end of sandbox %s: %s", sandbox_id, error)

    def _announce(self, sandbox: Sandbox, cause: str | None = None) -> None:
        self._notify(LifecycleEvent(sandbox, datetime.now(UTC), cause))
