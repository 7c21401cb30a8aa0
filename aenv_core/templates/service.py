"""Templates by name, and their builds from request to result."""

import asyncio
import logging
from collections.abc import AsyncIterable, AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import cast

from aenv_core.catalog import pulls, template_pages
from aenv_core.catalog import templates as queries
from aenv_core.catalog.overviews import TemplateReads
from aenv_core.catalog.packed_errors import pack_error, unpack_error
from aenv_core.catalog.resolving import resolve_template
from aenv_core.flights import SingleFlight
from aenv_core.guest.client import Guest
from aenv_core.host.shared import ChangeCount, SharedCounts
from aenv_core.host.tasks import Tasks, keep_repeating
from aenv_core.machines.pool import Pool
from aenv_core.masking import mask
from aenv_core.model.errors import (
    AenvError,
    InvalidRequestError,
    NotFoundError,
    SetupError,
    UnavailableError,
)
from aenv_core.model.keys import ADMIN
from aenv_core.model.machine import Resources
from aenv_core.model.recipe import FromDockerfile, FromImage, Recipe
from aenv_core.model.sandbox import RequestKey, Sandbox, SandboxPage
from aenv_core.model.snapshot import Snapshot
from aenv_core.model.template import (
    BASE_TEMPLATE,
    DEFAULT_TAG,
    Build,
    BuildFailure,
    BuildState,
    Overview,
    Prefetch,
    Pull,
    PullRequest,
    SnapshotFilter,
    SnapshotTerms,
    Template,
)
from aenv_core.peers.calls import Peers
from aenv_core.settings.schema import Settings
from aenv_core.snapshots.publisher import Publisher
from aenv_core.snapshots.service import SnapshotService
from aenv_core.snapshots.work import batches, until_done
from aenv_core.templates.build_session import BuildSession
from aenv_core.templates.builder import Builder
from aenv_core.templates.copying.placing import Destination, copy_step
from aenv_core.templates.dockerfile.stages import parse as parse_dockerfile
from aenv_core.templates.engine import BuildEngine, cache_key
from aenv_core.templates.labelled import find_or_pull
from aenv_core.templates.logs import BuildLog, open_log
from aenv_core.templates.names import check_name, check_tags, split_reference
from aenv_core.templates.prefetching import Prefetcher
from aenv_core.templates.pulls import ImagePulls
from aenv_core.templates.refusals import with_asked_wait
from aenv_core.templates.start_counter import StartCounter
from aenv_core.templates.uploads import Uploads

_MAX_STEPS = 1000
_MAX_RESOLVED = 10_000
_RECORD_RETRY_SECONDS = 1
_EXPIRY_SECONDS = 5
# Starts wait behind each transaction.
_REMOVALS_AT_ONCE = 32
_STORE_WAIT_SECONDS = 600

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _FailedBuild:
    failure: BuildFailure
    error: AenvError


@dataclass(eq=False)
class TemplateService(TemplateReads):
    """The node's `Templates`. It also finds the snapshots that sandboxes start from."""

    _settings: Settings
    _node: str
    _snapshots: SnapshotService
    _engine: BuildEngine
    _pool: Pool
    _uploads: Uploads
    _publisher: Publisher
    _peers: Peers
    """Builds run in the main worker."""

    def __post_init__(self) -> None:
        self._admission = self._pool.admission
        self._tasks = Tasks()
        self.building: set[str] = set()
        self._bases: SingleFlight[None] = SingleFlight()
        self._start_counter = StartCounter(self._catalog)
        self.count_start = self._start_counter.count
        self._resolved: dict[tuple[str, str], tuple[Build, int]] = {}
        """Spares each create three queries, until the count of changes that it names has passed."""
        peers = self._peers
        self._changes = ChangeCount(peers.worker, "templates")
        self._builds = SharedCounts(peers.worker, "builds", 1)
        peers.offer("templates.ensure_base", self._ensure_base)
        peers.offer("templates.start_build", self._start_build)
        peers.offer("templates.from_image", self._from_image_for_other)
        peers.offer("templates.changed", self._note_others_change)
        peers.offer("templates.record_starts", self._start_counter.record)
        self._pulls = ImagePulls(
            self._catalog,
            self._settings,
            self._node,
            self._engine.images,
            self._admission,
            self._tasks,
            self._build_image,
        )
        # Half of the slots stay free for the images that creates wait for.
        at_once = max(self._settings.templates.max_parallel_builds // 2, 1)
        self._prefetcher = Prefetcher(self._node, at_once, self._tasks, self._fetch_ahead)
        peers.offer("templates.pull", self._pulls.pull)
        peers.offer("templates.prefetch", self._prefetcher.add)

    def count_builds(self) -> int:
        return self._builds.total(0)

    async def recover(self) -> None:
        self._tasks.spawn(self._start_counter.keep_recording())
        if not self._peers.worker.is_main:
            return
        await asyncio.to_thread(self._uploads.open)
        self._tasks.spawn(self._uploads.keep_collecting())
        seconds = min(_EXPIRY_SECONDS, self._settings.snapshots.collect_seconds)
        self._tasks.spawn(keep_repeating(self._expire, seconds, "Cannot delete expired snapshots"))
        failure = BuildFailure("the server stopped during the build: start it again", "finalize")
        await self._catalog.run(pulls.remove_unfinished, self._node, failure)
        await self._catalog.run(queries.fail_unfinished, self._node, failure)

    async def aclose(self) -> None:
        await self._tasks.aclose()
        await self._start_counter.record()

    async def ensure_base(self, owner: str) -> None:
        """Builds the owner's `base` template, unless that is ready or being built."""
        await self._peers.on_main("templates.ensure_base", owner)

    async def _ensure_base(self, owner: str) -> None:
        await self._tasks.finish(self._bases.join(owner, partial(self._build_base, owner)))

    async def _build_base(self, owner: str) -> None:
        with suppress(NotFoundError):
            if any(tag.name == DEFAULT_TAG for tag in await self.tags(owner, BASE_TEMPLATE)):
                return
        image = self._settings.templates.base_image
        logger.info("Building the %s template from %s", BASE_TEMPLATE, image)
        build = await self.register_build(owner, BASE_TEMPLATE)
        await self._catalog.run(queries.begin_build, owner, self._node, build.id, "")
        if error := await self._build(build, Recipe(FromImage(image))):
            raise SetupError(
                f"cannot build the {BASE_TEMPLATE} template ({error}): "
                "run `aenv doctor`, and check templates.base_image"
            )

    async def resolve(self, owner: str, reference: str) -> tuple[Build, Snapshot]:
        changes = self._changes.read()
        build, valid_for = self._resolved.get((owner, reference), (None, None))
        if not build or valid_for != changes:
            target = split_reference(reference)
            if target == (BASE_TEMPLATE, DEFAULT_TAG) and owner != ADMIN:
                await self.ensure_base(owner)
            build = await self._catalog.run(queries.ready_build, owner, *target)
            if not self._catalog.is_shared or target[1] == build.id:  # other nodes move tags too
                if len(self._resolved) >= _MAX_RESOLVED:
                    self._resolved.clear()
                self._resolved[owner, reference] = build, changes
        assert build.snapshot_id
        return build, await self._snapshots.snapshot(build.snapshot_id)

    async def pull(self, owner: str, request: PullRequest, wait_seconds: float | None) -> Pull:
        return cast(Pull, await self._peers.on_main("templates.pull", owner, request, wait_seconds))

    async def find_or_pull(self, owner: str, name: str) -> str:
        return await find_or_pull(self._catalog, self.pull, owner, name)

    async def _build_image(self, build: Build, recipe: Recipe) -> bool:
        if build.id in self.building:
            return False
        self.building.add(build.id)
        self._share_build_count()
        error = await self._build(build, recipe)
        # An earlier build would keep its image for ever, and a failed one would use up the quota.
        self._forget(await self._catalog.run(queries.remove_superseded, build.template))
        if error:
            raise error
        await self._prefer_this_node(build)
        return True

    async def prefetch(self, owner: str, names: Sequence[str], copies: int) -> Sequence[Prefetch]:
        found = await self._peers.on_main("templates.prefetch", owner, names)
        return cast(Sequence[Prefetch], found)

    async def _fetch_ahead(self, owner: str, name: str) -> None:
        build, snapshot = await self.resolve(owner, await self.find_or_pull(owner, name))
        self._admission.require_disk()
        with ExitStack() as held:
            held.enter_context(self._snapshots.hold(snapshot))
            await self._wait_until_readable(build)
            for file in snapshot.files.values():
                async with AsyncExitStack() as attached:
                    await self._snapshots.attach(file, attached, whole=True)
        self._snapshots.note_recent_template(snapshot.id)
        await self._prefer_this_node(build)

    async def _wait_until_readable(self, build: Build) -> None:
        """Another node's new snapshot is readable here once that node has stored it."""
        if not self._catalog.is_shared:
            return
        wanted = build.template.owner, build.template.id, build.id
        for _ in range(_STORE_WAIT_SECONDS):
            only_on = (await self._catalog.run(resolve_template, *wanted)).only_on
            if only_on in (None, self._node):
                return
            await asyncio.sleep(1)
        raise UnavailableError(f"the snapshot is still only on node {only_on}")

    async def _prefer_this_node(self, build: Build) -> None:
        if self._catalog.is_shared:
            await self._catalog.run(pulls.note_prefetch, build.id, self._node)

    async def from_image(
        self, owner: str, image: FromImage, resources: Resources, held: ExitStack
    ) -> tuple[Build, Snapshot]:
        """A build of no steps that only the step cache knows. Held until `held` closes."""
        if not self._peers.worker.is_main:
            build, snapshot = await self._peers.on_main(
                "templates.from_image", owner, image, resources
            )
            held.enter_context(self._snapshots.hold(snapshot))  # the step cache has kept it so far
            return build, snapshot
        now = datetime.now(UTC)
        template = Template(image.reference, owner, image.reference, now)
        build = Build("", template, BuildState.READY, resources, (), now)
        unkept = BuildLog(self._catalog, build.id)
        session = BuildSession(owner, resources, self._engine, unkept, held)
        builder = Builder(Recipe(image), session, self._uploads)
        return build, await self._run(builder, owner, held)

    async def _from_image_for_other(
        self, owner: str, image: FromImage, resources: Resources
    ) -> tuple[Build, Snapshot]:
        with ExitStack() as held:
            return await self.from_image(owner, image, resources, held)

    async def for_size(
        self, owner: str, snapshot: Snapshot, resources: Resources, held: ExitStack
    ) -> Snapshot:
        """The snapshot to start a sandbox of this size from, held until `held` closes."""
        held.enter_context(self._snapshots.hold(snapshot))
        return await self._engine.for_size(owner, snapshot, resources, held)

    async def list(self, owner: str, page: SandboxPage | None = None) -> Sequence[Overview]:
        await self._record_starts()
        return await super().list(owner, page)

    async def overview(self, owner: str, template: str) -> Overview:
        await self._record_starts()
        return await super().overview(owner, template)

    async def _record_starts(self) -> None:
        await self._start_counter.record()
        await self._peers.ask_others("templates.record_starts")

    async def add_tags(self, owner: str, reference: str, tags: Sequence[str]) -> Build:
        target = *split_reference(reference), check_tags(tags)

        async def add() -> Build:
            build, removed = await self._catalog.run(queries.add_tags, owner, *target)
            self._forget(removed)
            return _without_labels(build)

        return await self._tasks.finish(add())

    async def remove_tags(self, owner: str, template: str, tags: Sequence[str]) -> None:
        async def remove() -> None:
            names = check_tags(tags)
            self._forget(await self._catalog.run(queries.remove_tags, owner, template, names))

        await self._tasks.finish(remove())

    async def keep_snapshot(
        self,
        name: str,
        tag: str,
        sandbox: Sandbox,
        snapshot: Snapshot,
        key: RequestKey | None = None,
        terms: SnapshotTerms | None = None,
    ) -> Build:
        stores_first = self._settings.snapshots.wait_for == "store"
        if stores_first:  # so that a failure leaves the tag on the last good one
            await self._publisher.publish(snapshot, sandbox)
        build, replaced = await self._catalog.run(
            queries.add_snapshot_build, sandbox, name, tag, snapshot.id, key, terms
        )
        self._forget(replaced)
        await self._catalog.sync()
        if stores_first:
            await self._publisher.publish(snapshot, build)
        return _without_labels(build)

    async def delete_snapshots(self, owner: str, labels: Mapping[str, str]) -> int:
        if not labels:  # as from an unset variable, which must not cost every snapshot
            raise InvalidRequestError("name at least one label")

        async def remove() -> int:
            wanted = owner, SnapshotFilter(labels=labels), SandboxPage()
            return await self._remove(await self._catalog.run(template_pages.snapshot_ids, *wanted))

        return await self._tasks.finish(remove())

    async def _expire(self) -> None:
        while ids := await self._catalog.run(queries.expired_snapshots, _REMOVALS_AT_ONCE):
            await self._remove(ids)

    async def _remove(self, build_ids: Sequence[str]) -> int:
        count = 0
        for batch in batches(build_ids, _REMOVALS_AT_ONCE):
            removed = await self._catalog.run(queries.remove_snapshots, batch)
            self._forget(removed)
            count += len(removed)
        return count

    async def delete(self, owner: str, template: str) -> None:
        name, colon, tag = template.partition(":")
        if colon and not tag:  # as from an unset variable, which must not cost every tag
            raise InvalidRequestError(f"{template[:80]!r} has an empty tag")

        async def remove() -> None:
            self._forget(await self._catalog.run(queries.remove_template, owner, name, tag))

        await self._tasks.finish(remove())

    def _forget(self, removed: Sequence[Build]) -> None:
        """Must follow every change of builds or tags. `removed` has the deleted builds."""
        self._changes.add()
        self._peers.tell_others("templates.changed", removed)
        self._act_on_change(removed)

    async def _note_others_change(self, removed: Sequence[Build]) -> None:
        self._act_on_change(removed)

    def _act_on_change(self, removed: Sequence[Build]) -> None:
        self._publisher.wake()
        for build in removed:
            if build.snapshot_id:
                self._pool.drop(build.snapshot_id)
                self._snapshots.secrets_released.set()

    async def has_upload(self, owner: str, upload: str) -> bool:
        return await asyncio.to_thread(self._uploads.use, owner, upload)

    async def put_upload(self, owner: str, upload: str, tar: AsyncIterable[bytes]) -> None:
        self._admission.require_disk()
        await self._uploads.put(owner, upload, tar)

    async def copy_upload(self, owner: str, upload: str, guest: Guest, folder: str) -> None:
        destination = Destination(folder, True, "0:0", None)
        await copy_step(guest, self._uploads.path(owner, upload), ".", destination)

    def read_upload(self, owner: str, upload: str) -> AsyncIterator[bytes]:
        return self._uploads.read(owner, upload)

    async def register_build(
        self,
        owner: str,
        name: str,
        tags: Sequence[str] = (),
        cpus: int | None = None,
        memory_mb: int | None = None,
        min_disk_mb: int = 0,
        *,
        key: RequestKey | None = None,
    ) -> Build:
        names = check_tags(tags) or [DEFAULT_TAG]
        resources = self._admission.shape(None, cpus, memory_mb)
        if min_disk_mb > resources.disk_mb:
            resources = self._admission.shape(resources, disk_mb=min_disk_mb)
        return await self._catalog.run(
            queries.add_build, owner, self._node, check_name(name), names, resources, key
        )

    async def start_build(self, owner: str, build_id: str, recipe: Recipe) -> Build:
        return cast(
            Build, await self._peers.on_main("templates.start_build", owner, build_id, recipe)
        )

    async def _start_build(self, owner: str, build_id: str, recipe: Recipe) -> Build:
        if len(recipe.steps) > _MAX_STEPS:
            raise InvalidRequestError(f"a build has at most {_MAX_STEPS} steps")
        if isinstance(recipe.base, FromDockerfile):
            await asyncio.to_thread(parse_dockerfile, recipe.base)
            if recipe.base.upload and not await self.has_upload(owner, recipe.base.upload):
                raise InvalidRequestError("the Dockerfile's context was not uploaded")

        async def begin() -> Build:
            build, is_ours = await self._catalog.run(
                queries.begin_build, owner, self._node, build_id, cache_key(recipe)
            )
            if is_ours and build.id not in self.building:
                self.building.add(build.id)
                self._share_build_count()
                self._tasks.spawn(self._build(build, recipe))
            return build

        return await self._tasks.finish(begin())

    def _share_build_count(self) -> None:
        self._builds.own[0] = len(self.building)

    async def _build(self, build: Build, recipe: Recipe) -> AenvError | None:
        with ExitStack() as held:
            held.callback(self._share_build_count)
            held.callback(self.building.discard, build.id)
            outcome = await self._attempt(build, recipe, held)
            # The build's caller polls until the end is recorded, so a full disk must not lose it.
            record = partial(self._record_end, build, outcome)
            await until_done(record, _RECORD_RETRY_SECONDS, f"record the end of build {build.id}")
            return outcome.error if isinstance(outcome, _FailedBuild) else None

    async def _record_end(self, build: Build, outcome: Snapshot | _FailedBuild) -> None:
        if isinstance(outcome, _FailedBuild):
            await self._catalog.run(queries.fail_build, build.id, outcome.failure)
        else:
            self._forget(await self._catalog.run(queries.finish_build, build, outcome.id))
            self._snapshots.note_recent_template(outcome.id)

    async def _attempt(
        self, build: Build, recipe: Recipe, held: ExitStack
    ) -> Snapshot | _FailedBuild:
        async with open_log(self._catalog, build.id) as log:
            session = BuildSession(build.template.owner, build.resources, self._engine, log, held)
            builder = Builder(recipe, session, self._uploads)
            try:
                snapshot = await self._run(builder, build.template.owner, held)
                if self._catalog.is_shared:  # so that what reads as ready outlasts this node
                    log.say("Copying it to the store")
                    await self._publisher.store(snapshot.id)
                return snapshot
            except Exception as error:
                if isinstance(error, AenvError):
                    cause = with_asked_wait(error)
                else:
                    logger.exception("Build %s failed", build.id)
                    cause = AenvError(f"the server failed: {error!r}")
                log.say(str(cause), "error")
                message = mask(str(cause))
                masked = unpack_error(pack_error(cause)[0], message)
                return _FailedBuild(BuildFailure(message, builder.position), masked)

    async def _run(self, builder: Builder, owner: str, held: ExitStack) -> Snapshot:
        async def resolve(reference: str) -> Snapshot:
            _, snapshot = await self.resolve(owner, reference)
            if snapshot.group:
                raise InvalidRequestError("a build cannot start from a group's snapshot")
            held.enter_context(self._snapshots.hold(snapshot))
            return snapshot.without_memory()

        limit = asyncio.timeout(self._settings.templates.build_timeout_seconds)
        try:
            async with limit:
                return await builder.run(resolve)
        except Exception:
            if not limit.expired():
                raise
            raise AenvError("the build took longer than templates.build_timeout_seconds") from None


def _without_labels(build: Build) -> Build:
    """A gateway of an earlier release refuses a reply that has this field."""
    return replace(build, labels={})
