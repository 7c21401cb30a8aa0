"""The `Sandboxes` interface of one node. It checks each request, and calls the part that does it.

`create` is written out here. The interface's docstrings say what each method promises.
"""

import asyncio
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import TypeVar

from aenv_core.catalog.receipts import ReceiptClaim
from aenv_core.guest.processes import check_variables
from aenv_core.host.shared import SharedCounts
from aenv_core.host.tasks import keep_repeating
from aenv_core.ids import new_id
from aenv_core.machines.instance import Instance
from aenv_core.machines.instances import StartTerms
from aenv_core.machines.node_load import Load
from aenv_core.machines.pool import Pool
from aenv_core.machines.saver import Saver
from aenv_core.machines.supply import Supply
from aenv_core.model.activity import Entry, Sample
from aenv_core.model.episode import PHASE_LABEL, Change, Phase, PhaseChange
from aenv_core.model.errors import (
    AenvError,
    CapacityError,
    InvalidRequestError,
    SandboxNotFoundError,
    SandboxPausedError,
    UnavailableError,
    UnsupportedError,
)
from aenv_core.model.group import Mount, member_sizes, split_member_id
from aenv_core.model.machine import Resources
from aenv_core.model.network import Egress, Ingress
from aenv_core.model.node import NodeMode, NodeReport
from aenv_core.model.packages import BEFORE_LABEL, PACKAGES_LABEL
from aenv_core.model.recipe import FromImage
from aenv_core.model.record import Record
from aenv_core.model.sandbox import (
    MAX_FORKS,
    RequestKey,
    Resumption,
    Sandbox,
    SandboxRequest,
    SandboxState,
    Tier,
    egress_in_force,
)
from aenv_core.model.snapshot import Snapshot
from aenv_core.model.template import Build, SnapshotTerms
from aenv_core.packages.service import PackageService
from aenv_core.restarts.handover import Restart
from aenv_core.sandboxes import volumes
from aenv_core.sandboxes.access import GuestAccess
from aenv_core.sandboxes.changed_files import page_of_changes
from aenv_core.sandboxes.expiry import Expiry
from aenv_core.sandboxes.forking import Forking
from aenv_core.sandboxes.groups import GroupPlanner, check_group, check_mounts
from aenv_core.sandboxes.lifecycle import SandboxLifecycle
from aenv_core.sandboxes.live import LiveSandbox, exclusive
from aenv_core.sandboxes.log import log_of
from aenv_core.sandboxes.meter import Meter, measure_all
from aenv_core.sandboxes.moves import Moves
from aenv_core.sandboxes.ownership import OwnershipSync
from aenv_core.sandboxes.pausing import Pausing
from aenv_core.sandboxes.phases import Phases
from aenv_core.sandboxes.shutdown import is_host_stopping
from aenv_core.sandboxes.tiers import Tiers
from aenv_core.settings.schema import Settings
from aenv_core.snapshots.publisher import Publisher
from aenv_core.templates.names import split_snapshot_name
from aenv_core.templates.service import TemplateService
from aenv_core.volumes.mounts import VolumeMounts, check_beside_group, mounts_in_label
from aenv_core.volumes.publisher import VolumePublisher

Rules = TypeVar("Rules", Egress, Ingress)

_MAX_LABELS, _MAX_LABEL_CHARACTERS = 256, 65536
_MAX_TASK_CHARACTERS = 200
_MODES = (NodeMode.ACTIVE, NodeMode.CORDONED, NodeMode.DRAINING)
_RELIEF_SECONDS = 0.5
_MAX_RETENTION_SECONDS = 100 * 366 * 24 * 3600
# A sandbox that wakes has its first timeout again, and at least this.
_MIN_WAKING_SECONDS = 300


@dataclass(eq=False, repr=False)
class SandboxService:
    _settings: Settings
    _node: str
    _lifecycle: SandboxLifecycle
    _pool: Pool
    _saver: Saver
    _templates: TemplateService
    _publisher: Publisher
    _packages: PackageService
    _restart: Restart

    def __post_init__(self) -> None:
        """Make the parts. Each is given only parts that were made before it."""
        settings, lifecycle, pool, saver = self._settings, self._lifecycle, self._pool, self._saver
        instances = pool.instances
        self._admission = admission = pool.admission
        self._snapshots = snapshots = instances.snapshots
        self._rows = rows = lifecycle.rows
        self.list, self.search = rows.reads.list, rows.reads.search
        self.count_matches, self.access_token = rows.reads.count_matches, rows.reads.access_token
        self.access_tokens = rows.reads.access_tokens
        self.access_token_batches = rows.reads.access_token_batches
        self._events = events = lifecycle.events
        self.clock = clock = lifecycle.clock
        self._tiers = tiers = Tiers(
            settings, lifecycle, rows, instances, saver, self._publisher, clock
        )
        self._supply = supply = Supply(settings, instances, admission, pool, tiers.evict_one)
        self._pausing = pausing = Pausing(
            lifecycle, rows, instances, admission, saver, supply, tiers, clock
        )
        self._expiry = Expiry(lifecycle, pausing, rows.lease, self._restart, clock)
        self._forking = Forking(
            lifecycle, rows, snapshots, saver, supply, self._expiry, clock, instances.peers.worker
        )
        self.ownership = OwnershipSync(
            self._node, lifecycle, rows, events, instances, snapshots, pausing
        )
        self.moves = Moves(lifecycle, rows, self.ownership, tiers, pausing, clock)
        self._worker = instances.peers.worker
        self._mode = SharedCounts(self._worker, "mode", 1).row(0)
        self.machines_by_worker = admission.loads.machines_by_worker
        self.note_lost_call = self.ownership.note_lost_call
        self.prepare_to_stop = instances.prepare_to_stop
        self._find, self._find_member = self.ownership.find, self.ownership.find_member
        self._groups = GroupPlanner(self._templates, pool)
        self.volume_publisher = VolumePublisher(
            snapshots, self._publisher, instances.peers, instances.vmm_name
        )
        self._mounts = VolumeMounts(snapshots, self.volume_publisher)
        lifecycle.watch(
            partial(volumes.publish_change, lifecycle.background, rows, self.volume_publisher)
        )
        self._phases = Phases(
            settings.sandboxes, lifecycle, instances.network, clock, instances.peers
        )
        gauge = events.metrics.gauge
        gauge("queued_verifiers", "Verifiers that wait for a turn.", self._phases.turns.waiting)
        gauge("queued_starts", "Starts that wait for room.", self._supply.queue.__len__)
        gauge("pooled", "Machines in the warm pool.", pool.count_ready)

    @property
    def mode(self) -> NodeMode:
        return _MODES[self._mode[0]]

    @mode.setter
    def mode(self, mode: NodeMode) -> None:
        self._mode[0] = _MODES.index(mode)

    async def recover(self) -> None:
        await self.ownership.recover(self._restart)
        # These replace what a lost worker had counted, even if this one has no sandbox.
        self._admission.loads.count(Load())
        self._admission.loads.count_running(Load())
        self._admission.loads.set_sandboxes(len(self._lifecycle.all()))
        spawn = self._lifecycle.background.spawn
        spawn(keep_repeating(self._supply.relieve_pressure, _RELIEF_SECONDS, "Cannot free memory"))
        if seconds := self._settings.sandboxes.metrics_seconds:
            measure = partial(measure_all, seconds, self._measurable)
            spawn(keep_repeating(measure, seconds, "Cannot measure the sandboxes"))

    async def must_save_at_stop(self) -> bool:
        return self._settings.sandboxes.on_stop != "keep" or await is_host_stopping()

    async def save_at_stop(self) -> None:
        await self._pool.aclose()
        await self.moves.save_all()

    async def aclose(self) -> None:
        await self._pool.aclose()
        if await self.must_save_at_stop():
            await self.moves.save_all()
        self._expiry.close()
        await self._lifecycle.aclose()
        self._phases.close()

    async def create(self, owner: str, request: SandboxRequest) -> Sandbox:
        self.require_uncordoned()
        began = self.clock.monotonic()
        lifetime = self._lifetime(request.timeout_seconds)
        check_variables(request.env)
        _check_labels(request.labels)
        _check_retention(request.lifecycle.retention_seconds)
        if request.group:
            check_group(request.group, self._settings.sandboxes.max_count)
        mounts = [*request.volumes, *mounts_in_label(request.labels)]
        check_mounts([Mount(each.path, "volume") for each in mounts])
        with ExitStack() as held:
            build, snapshot, resources = await self._starting_point(owner, request, held)
            snapshot = await self._mounts.add_to(owner, snapshot, mounts, held)
            new_group = None
            if asked := request.group:
                snapshot, new_group = await self._groups.plan(
                    owner, asked, snapshot, resources, held
                )
            if snapshot.group:
                check_beside_group(snapshot.volumes, snapshot.group)
            await self._rows.require_quota(owner, member_sizes(resources, snapshot.group))
            egress = _rules(request.egress, snapshot.egress, request.inherited)
            egress = await self._packages.secrets.with_encrypted_rules(owner, egress)
            task = self._task_name(request.labels, build.template.name)
            packages = await self._packages.choose(owner, request.labels, task)
            phase = Phase.SETUP if PHASE_LABEL in request.labels else None
            in_force = egress_in_force(egress, owner, packages, phase)
            ticket = self._supply.queue_ticket(owner)
            terms = StartTerms(in_force, sharing_key=owner)
            pooled = not snapshot.volume_roles(read_only=False)
            supplied = self._supply.instance(
                ticket, snapshot, resources, terms, pooled=pooled, new_group=new_group
            )
            async with supplied as instance:
                now = self.clock.now()
                record = Sandbox(
                    id=self._worker.own_id(new_id),
                    owner=owner,
                    node=self._node,
                    state=SandboxState.RUNNING,
                    template_id=build.template.id,
                    template_name=build.template.name,
                    build_id=build.id,
                    resources=resources,
                    labels=dict(request.labels),
                    env=dict(request.env),
                    egress=egress,
                    access_token=secrets.token_hex(32),
                    started_at=now,
                    expires_at=now + lifetime,
                    timeout_seconds=request.timeout_seconds,
                    lifecycle=request.lifecycle,
                    started_by=instance.started_by,
                    ingress=_rules(request.ingress, snapshot.ingress, request.inherited),
                    traffic_token=secrets.token_hex(32),
                    task=task,
                    group=snapshot.group,
                    phase=phase,
                    packages=packages,
                    volumes=snapshot.volumes,
                )
                seconds = self.clock.monotonic() - began
                claim = ReceiptClaim(request.key) if request.key else None
                await self._lifecycle.add(record, instance, seconds, claim)
        self._events.metrics.start_seconds.labels(record.started_by).observe(seconds)
        if build.id:
            self._templates.count_start(build.template.id)
        if build.snapshot_id:
            self._snapshots.note_recent_template(build.snapshot_id)
        return record

    async def _starting_point(
        self, owner: str, request: SandboxRequest, held: ExitStack
    ) -> tuple[Build, Snapshot, Resources]:
        size = request.cpus, request.memory_mb, request.disk_mb
        if isinstance(image := request.template, FromImage):
            resources = self._admission.shape(None, *size)
            build, snapshot = await self._templates.from_image(owner, image, resources, held)
        elif request.disk_mb is not None:
            raise InvalidRequestError("a sandbox has the disk size of its template")
        else:
            build, snapshot = await self._templates.resolve(owner, image)
            resources = self._admission.shape(build.resources, *size)
        return build, await self._templates.for_size(owner, snapshot, resources, held), resources

    def _task_name(self, labels: Mapping[str, str], template_name: str) -> str:
        named = filter(None, map(labels.get, self._settings.history.task_labels))
        task = next(named, template_name)[:_MAX_TASK_CHARACTERS]
        return "".join(char if char.isprintable() else "\ufffd" for char in task)

    def _lifetime(self, seconds: float) -> timedelta:
        longest = self._settings.sandboxes.max_timeout_seconds
        if not 0 <= seconds <= longest:
            raise InvalidRequestError(f"the timeout must be from 0 to {longest} seconds")
        return timedelta(seconds=seconds)

    def _waking_lifetime(self, record: Sandbox) -> timedelta:
        seconds = max(record.timeout_seconds, _MIN_WAKING_SECONDS)
        return timedelta(seconds=min(seconds, self._settings.sandboxes.max_timeout_seconds))

    def require_uncordoned(self) -> None:
        if self.mode != NodeMode.ACTIVE:
            raise CapacityError(f"node {self._node} is {self.mode}")

    def report(self) -> NodeReport:
        """The report leaves frozen sandboxes out, since they give way to a new one."""
        return self._admission.report(self._admission.loads.running())

    def count(self) -> int:
        return self._admission.loads.sandboxes()

    def local(self) -> Sequence[Sandbox]:
        return [sandbox.record for sandbox in self._lifecycle.all()]

    async def get(self, owner: str, sandbox_id: str) -> Sandbox:
        sandbox, index = await self._find_member(sandbox_id, owner)
        return sandbox.record.member(index)

    async def find(self, sandbox_id: str) -> Sandbox:
        sandbox, index = await self._find_member(sandbox_id)
        return sandbox.record.member(index)

    async def ping(self, owner: str, sandbox_id: str) -> None:
        await self._find_member(sandbox_id, owner)
        await (await self.enter(sandbox_id, wake=False)).processes.running()

    async def enter(self, sandbox_id: str, *, wake: bool = True) -> GuestAccess:
        sandbox, index = await self._find_member(sandbox_id)
        while not (access := sandbox.members[index].access):
            if wake and sandbox.record.lifecycle.wakes_on_traffic:
                await self._pausing.wake_for_traffic(sandbox, self._waking_lifetime(sandbox.record))
            elif sandbox.state.pause and not sandbox.pending_resumes:
                raise SandboxPausedError(sandbox_id)
            else:
                await sandbox.wait_for_operations()
        return access

    async def samples(self, owner: str, sandbox_id: str) -> Sequence[Sample]:
        sandbox, index = await self._find_member(sandbox_id, owner)
        if (member := sandbox.members[index]).instance:
            await member.meter.refresh(member.instance, member.size)
        return member.meter.samples()

    def _measurable(self) -> Iterator[tuple[Meter, Instance, Resources]]:
        for sandbox in self._lifecycle.all():
            for member in sandbox.members:
                if member.access and member.instance:
                    yield member.meter, member.instance, member.size

    async def log(self, owner: str, sandbox_id: str) -> Sequence[Entry]:
        entries = self._events.logs.read(split_member_id(sandbox_id)[0], owner)
        return log_of(await self.record(owner, sandbox_id)) if entries is None else entries

    async def record(self, owner: str, sandbox_id: str) -> Record:
        sandbox_id = split_member_id(sandbox_id)[0]
        with suppress(SandboxNotFoundError):
            sandbox = await self.ownership.find_as_is(sandbox_id, owner)
            await sandbox.refresh_totals()
            if not sandbox.has_ended:
                return sandbox.history()
        return await self._rows.final_record(sandbox_id, owner)

    async def set_phase(self, owner: str, sandbox_id: str, change: PhaseChange) -> Record:
        sandbox, index = await self._find_member(sandbox_id, owner)
        await self._phases.change(sandbox, index, change)
        return sandbox.history()

    async def changes(
        self, owner: str, sandbox_id: str, after: str, limit: int
    ) -> Sequence[Change]:
        sandbox, index = await self._find_member(sandbox_id, owner)
        await sandbox.wait_for_operations()
        if sandbox.state.pause or not (instance := sandbox.members[index].instance):
            raise SandboxPausedError(sandbox_id)
        return await page_of_changes(instance, after, limit)

    async def set_timeout(
        self, owner: str, sandbox_id: str, seconds: float, *, only_extend: bool = False
    ) -> Sandbox:
        lifetime = self._lifetime(seconds)
        sandbox = await self._find(sandbox_id, owner)
        return await self._expiry.set_timeout(sandbox, lifetime, only_extend=only_extend)

    async def set_retention(self, owner: str, sandbox_id: str, seconds: float | None) -> Sandbox:
        _check_retention(seconds)
        return await self._pausing.set_retention(await self._find(sandbox_id, owner), seconds)

    async def set_egress(self, owner: str, sandbox_id: str, egress: Egress) -> Sandbox:
        sandbox = await self._find(sandbox_id, owner)
        if egress.header_rules and not sandbox.record.packages:
            raise UnsupportedError(
                "a sandbox of release 0.1.0 takes no header rules: start one from its snapshot"
            )
        egress = await self._packages.secrets.with_encrypted_rules(owner, egress)
        return await self._set_egress(sandbox, egress)

    @exclusive
    async def _set_egress(self, sandbox: LiveSandbox, egress: Egress) -> Sandbox:
        record = replace(sandbox.record, egress=egress)
        async with sandbox.with_egress_of(record):
            await self._lifecycle.amend(sandbox, record, sandbox.state.pause)
        return sandbox.record

    async def pause(self, owner: str, sandbox_id: str, *, memory: bool = True) -> bool:
        sandbox, tier = await self._find(sandbox_id, owner), Tier(self._settings.pause.wait_for)
        pausing = self._pausing.pause(sandbox, memory=memory, wait_for=tier)
        return await self._lifecycle.operations.finish(pausing)

    async def wait_for_tier(self, owner: str, sandbox_id: str, tier: Tier) -> Sandbox:
        sandbox = await self._find(sandbox_id, owner)
        await self._tiers.reach(sandbox, tier)
        return sandbox.record

    async def resume(
        self, owner: str, sandbox_id: str, request: Resumption
    ) -> tuple[Sandbox, bool]:
        lifetime = self._lifetime(request.timeout_seconds)
        if request.cpus or request.memory_mb:
            await self.ownership.refuse_sidecar(sandbox_id, owner)
        sandbox, index = await self._find_member(sandbox_id, owner)
        if not sandbox.state.instance and self.mode != NodeMode.ACTIVE:
            with sandbox.recording_failure("resume"):
                self.require_uncordoned()
        record, was_paused = await self._pausing.resume(sandbox, request, lifetime)
        return record.member(index), was_paused

    async def snapshot(
        self,
        owner: str,
        sandbox_id: str,
        name: str | None = None,
        *,
        memory: bool = True,
        key: RequestKey | None = None,
        terms: SnapshotTerms | None = None,
    ) -> Build:
        name_and_tag = split_snapshot_name(name)
        _check_labels(terms.labels if terms else {})
        sandbox = await self._find(sandbox_id, owner)

        async def take_and_keep() -> Build:
            with ExitStack() as held:
                taken = await self._forking.take_snapshot(
                    sandbox, held, memory=memory, durable=True
                )
                return await self._templates.keep_snapshot(*name_and_tag, *taken, key, terms)

        return await self._lifecycle.operations.finish(take_and_keep())

    async def fork(
        self,
        owner: str,
        sandbox_id: str,
        count: int,
        timeout_seconds: float,
        *,
        key: RequestKey | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> Sequence[Sandbox | AenvError]:
        def relabel(record: Sandbox) -> Sandbox:
            if labels is None:
                return record
            return replace(record, labels=dict(labels), task=task, packages=packages)

        _check_labels(labels or {})
        if not 1 <= count <= MAX_FORKS:
            raise InvalidRequestError(f"a fork has from 1 to {MAX_FORKS} children, not {count}")
        lifetime = self._lifetime(timeout_seconds)
        parent = await self._find(sandbox_id, owner)
        volumes.require_mounted(parent.record, mounts_in_label(labels or {}))
        task, packages = (
            self._task_name(labels or {}, parent.record.template_name),
            parent.record.packages,
        )
        if labels and labels.keys() & {PACKAGES_LABEL, BEFORE_LABEL}:
            packages = await self._packages.choose(owner, labels, task, packages)
        if not key:
            return await self._forking.fork(parent, count, lifetime, relabel)
        forking = self._forking.fork_once(parent, count, lifetime, relabel, key)
        return await self._lifecycle.operations.finish(forking)

    async def rollback(self, owner: str, sandbox_id: str, snapshot: str) -> Sandbox:
        sandbox = await self._find(sandbox_id, owner)
        build, target = await self._templates.resolve(owner, snapshot)
        lifetime = self._waking_lifetime(sandbox.record)
        with ExitStack() as held:
            target = await self._templates.for_size(owner, target, build.resources, held)
            return await self._pausing.rollback(sandbox, target, build.resources, lifetime)

    async def save_volumes(self, owner: str, sandbox_id: str) -> None:
        with suppress(SandboxNotFoundError):
            await self._save_volumes(await self._find(sandbox_id, owner))
        if ending := self._rows.final_records.get(sandbox_id):  # an end saves them too
            await asyncio.wait([ending])
        if sandbox_id in self._rows.final_records:
            raise UnavailableError(f"the last writes of sandbox {sandbox_id} are not saved yet")
        await self.volume_publisher.wake()

    @exclusive
    async def _save_volumes(self, sandbox: LiveSandbox) -> None:
        await volumes.save_now(sandbox, self._snapshots, self._rows)

    async def kill(self, owner: str, sandbox_id: str) -> None:
        await self.ownership.refuse_sidecar(sandbox_id, owner)
        sandbox = await self.ownership.find_as_is(sandbox_id, owner)
        await self._lifecycle.operations.finish(self._lifecycle.kill(sandbox))
        if (sandbox.record.env or sandbox.record.group) and sandbox.may_have_been_saved:
            self._snapshots.secrets_released.set()


def _check_labels(labels: Mapping[str, str]) -> None:
    if labels.get(PHASE_LABEL, Phase.SETUP) != Phase.SETUP:
        raise InvalidRequestError(f"the label {PHASE_LABEL} can only be {Phase.SETUP}")
    if len(labels) > _MAX_LABELS:
        raise InvalidRequestError(f"the metadata exceeds {_MAX_LABELS} entries")
    if sum(len(key) + len(value) + 1 for key, value in labels.items()) > _MAX_LABEL_CHARACTERS:
        raise InvalidRequestError(f"the metadata exceeds {_MAX_LABEL_CHARACTERS} characters")


def _check_retention(seconds: float | None) -> None:
    if seconds is not None and not 1 <= seconds <= _MAX_RETENTION_SECONDS:
        raise InvalidRequestError(
            f"the retention must be from 1 to {_MAX_RETENTION_SECONDS} seconds"
        )


def _rules(given: Rules | None, saved: Rules, inherited: tuple[str, ...]) -> Rules:
    """A request's network rules, with the `inherited` fields taken from its snapshot's."""
    if given is None:
        return saved
    kept = {name: value for name, value in vars(saved).items() if name in inherited}
    return replace(given, **kept) if kept else given
