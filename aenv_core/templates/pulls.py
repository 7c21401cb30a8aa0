"""Makes a template of an image, once, however many creates and clients ask for it."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from aenv_core.catalog import pulls as queries
from aenv_core.catalog import templates as template_queries
from aenv_core.catalog.database import Catalog
from aenv_core.host.rate_limits import RateLimiter
from aenv_core.host.tasks import Tasks
from aenv_core.images.reference import parse_reference, rewrite
from aenv_core.images.service import Images
from aenv_core.images.session import AbsentError
from aenv_core.machines.admission import Admission
from aenv_core.model.errors import CapacityError, CorruptDataError, ImageError, NotFoundError
from aenv_core.model.machine import Resources
from aenv_core.model.recipe import FromImage, Recipe
from aenv_core.model.template import Build, BuildState, Pull, PullRequest
from aenv_core.settings.schema import Settings
from aenv_core.templates.engine import cache_key
from aenv_core.templates.names import image_template_name
from aenv_core.templates.refusals import with_asked_wait

_MAX_PENDING = 1024
_MAX_CHECKED = 100_000
_CHECK_SECONDS = 10
_POLL_SECONDS = 0.2

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class ImagePulls:
    """Runs in the main worker. A pull goes on after its callers have left, for their next try."""

    _catalog: Catalog
    _settings: Settings
    _node: str
    _images: Images
    _admission: Admission
    _tasks: Tasks
    _build: Callable[[Build, Recipe], Awaitable[bool]]
    """Runs a build that has begun, and raises what fails it. False if the build runs already."""

    def __post_init__(self) -> None:
        self._running: dict[tuple[str, str, object], asyncio.Task[bool]] = {}
        self._pending: Counter[str] = Counter()
        self._checked_at: dict[tuple[str, str], float] = {}
        self._limiters: dict[str, RateLimiter] = defaultdict(RateLimiter)

    async def pull(self, owner: str, request: PullRequest, wait_seconds: float | None) -> Pull:
        name = image_template_name(request.image)
        key = owner, name, (request.cpus, request.memory_mb)
        ready = await self._catalog.run(queries.pulled, owner, name)
        resources = self._size_for(request, ready)
        usable = ready if ready and ready.resources == resources else None
        if usable and not (request.follows_tag and self._is_check_due(owner, name, request.image)):
            return Pull(name, "reused")
        if not (task := self._running.get(key)):
            if self._pending[owner] >= _MAX_PENDING:
                raise CapacityError(f"{_MAX_PENDING} images of this key are being pulled")
            self._pending[owner] += 1
            work = self._update(owner, name, request, usable)
            task = self._running[key] = self._tasks.keep(work)
            task.add_done_callback(partial(self._note_end, key))
        await asyncio.wait([task], timeout=wait_seconds)
        if not task.done():
            return Pull(name, "pending", self._limiter(request.image).refusal)
        return Pull(name, "pulled" if task.result() else "reused")

    def _size_for(self, request: PullRequest, ready: Build | None) -> Resources:
        base = ready.resources if ready else None
        return self._admission.shape(base, request.cpus, request.memory_mb)

    def _note_end(self, key: tuple[str, str, object], task: asyncio.Task[bool]) -> None:
        del self._running[key]
        self._pending[key[0]] -= 1
        if not task.cancelled() and (error := task.exception()):
            logger.info("Cannot make the template %s: %s", key[1], error)

    def _is_check_due(self, owner: str, name: str, image: str) -> bool:
        if parse_reference(image).digest:
            return False
        checked_at = self._checked_at.get((owner, name))
        seconds = self._settings.templates.image_check_seconds
        return checked_at is None or time.monotonic() - checked_at >= seconds

    def _limiter(self, image: str) -> RateLimiter:
        target = rewrite(parse_reference(image), self._settings.images.rewrites)
        return self._limiters[target.registry]

    async def _update(
        self, owner: str, name: str, request: PullRequest, usable: Build | None
    ) -> bool:
        """Returns whether the template needed a new build."""
        make = partial(self._make, owner, name, request)
        if usable:
            is_new = await self._follow_tag(request.image, usable, make)
        else:
            patience = self._settings.templates.build_timeout_seconds
            await self._limiter(request.image).run(make, patience, logger.debug)
            is_new = True
        if len(self._checked_at) >= _MAX_CHECKED:
            self._checked_at.clear()
        self._checked_at[owner, name] = time.monotonic()
        return is_new

    async def _follow_tag(
        self, image: str, build: Build, make: Callable[[], Awaitable[None]]
    ) -> bool:
        """False if the tag has not moved, or the registry fails, which must not stop a run."""
        limiter = self._limiter(image)
        if limiter.is_paused:
            return False
        try:
            async with asyncio.timeout(_CHECK_SECONDS):
                digest = await self._content_digest(image)
            if await self._catalog.run(queries.has_content, build.id, digest):
                return False
            await limiter.run(make, 0, logger.debug)
        except (ImageError, NotFoundError, TimeoutError) as error:
            cause = str(error) or "its registry is slow to answer"
            logger.warning("Using %s as it was last pulled: %s", image, cause)
            return False
        return True

    async def _content_digest(self, image: str) -> str:
        try:
            found = await self._images.resolve(image, None, logger.debug)
        except AbsentError as error:
            # slime stops its retries at the words "does not exist".
            raise NotFoundError(f"the image does not exist: {error}") from error
        except ImageError as error:
            raise with_asked_wait(error) from None
        return cache_key(found.key, found.user, found.workdir, sorted(found.env.items()))

    async def _make(self, owner: str, name: str, request: PullRequest) -> None:
        image, size_for = request.image, partial(self._size_for, request)
        # The look-up comes first, so that an unknown image leaves no template.
        wanted = owner, self._node, name, size_for, await self._content_digest(image)
        while True:
            build, is_ours = await self._catalog.run(queries.begin, *wanted)
            if build.state == BuildState.READY:
                return
            if is_ours and await self._build_image(build, image):
                return
            with suppress(NotFoundError):  # a pull that fails removes its build
                while await self._is_building(build):  # noqa: ASYNC110 - another node has it
                    await asyncio.sleep(_POLL_SECONDS)

    async def _build_image(self, build: Build, image: str) -> bool:
        try:
            return await self._build(build, Recipe(FromImage(image)))
        except (ImageError, CorruptDataError) as error:
            subject = f"cannot get the image {parse_reference(image)}: "
            raise type(error)(subject + str(error).removeprefix(subject)) from error

    async def _is_building(self, build: Build) -> bool:
        now = await self._catalog.run(template_queries.get_build, build.template.owner, build.id)
        return now.state == BuildState.BUILDING
