"""A sandbox that this node owns, running or paused, and the lock that orders its operations."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from functools import partial, wraps
from itertools import chain, repeat
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

from aenv_core.catalog.sandboxes import SandboxRow, UsageTotals
from aenv_core.clock import Clock
from aenv_core.host.retries import retry
from aenv_core.host.tasks import Tasks
from aenv_core.machines.saver import Saver
from aenv_core.model.episode import Phase
from aenv_core.model.errors import AenvError, ConflictError, QuotaError, SandboxNotFoundError
from aenv_core.model.network import Egress
from aenv_core.model.record import Record
from aenv_core.model.sandbox import Sandbox
from aenv_core.model.snapshot import IMAGE, TEMPLATE, Snapshot, StartSettings
from aenv_core.sandboxes import usage
from aenv_core.sandboxes.access import GuestAccess
from aenv_core.sandboxes.log import SandboxLog
from aenv_core.sandboxes.member import LiveMember
from aenv_core.sandboxes.states import Ended, New, Running, State

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")

logger = logging.getLogger(__name__)


class NotPausedError(ConflictError):
    def __init__(self, sandbox_id: str) -> None:
        super().__init__(f"sandbox {sandbox_id} is not paused")


class LiveSandbox:
    """Only `SandboxLifecycle._enter` assigns `state`, and `record`, which is what callers see."""

    def __init__(
        self,
        row: SandboxRow,
        snapshot: Snapshot,
        log: SandboxLog,
        clock: Clock,
        operations: Tasks,
        write_totals: Callable[["LiveSandbox"], None],
    ) -> None:
        self.id = row.sandbox.id
        self.epoch = row.epoch
        """Counts the sandbox's moves between nodes. The catalog refuses a write with an old one."""
        self.state: State = New(snapshot)
        self.record = row.sandbox
        self.log = log
        sidecars = chain(row.totals.sidecars, repeat(UsageTotals()))
        totals = chain([replace(row.totals, sidecars=())], sidecars)
        group, write = row.sandbox.group, partial(self._write_while_alive, write_totals)
        names = [layout.name for layout in group.layouts] if group else [None]
        self.members = [
            LiveMember(next(totals), size, log, name, clock, write)
            for name, size in zip(names, row.sandbox.sizes, strict=True)
        ]
        self.pending_resumes = 0
        """How many `waking` operations are waiting for the lock or under way."""
        self.last_saved_id: str | None = None
        """The last snapshot that was taken since the sandbox started from `state.snapshot`."""
        self._clock = clock
        self._operations = operations
        self._lock = asyncio.Lock()
        self._lock_holder: asyncio.Task[Any] | None = None

    def _write_while_alive(self, write: Callable[["LiveSandbox"], None]) -> None:
        if not self.has_ended:
            write(self)

    @property
    def totals(self) -> UsageTotals:
        """The main member's totals also have what concerns the whole sandbox, such as pauses."""
        main, *sidecars = (member.totals for member in self.members)
        return replace(main, sidecars=tuple(sidecars)) if sidecars else main

    @totals.setter
    def totals(self, totals: UsageTotals) -> None:
        self.members[0].totals = replace(totals, sidecars=()) if totals.sidecars else totals

    @property
    def access(self) -> GuestAccess | None:
        return self.members[0].access

    def update_members(self) -> None:
        """Call this after each change of `state` or `record`."""
        instances = self.state.instance.members if self.state.instance else None
        for index, (member, size) in enumerate(zip(self.members, self.record.sizes, strict=True)):
            member.size, member.instance = size, instances[index] if instances else None
            member.phase = self.record.phase or Phase.AGENT
            if member.access:
                member.access.record = self.record.member(index)
        self.apply_phase()

    def apply_phase(self) -> None:
        """Have later commands confined and sealed as the phase asks."""
        if not self.record.phase:
            return
        grading = self.members[0].totals.grading
        sealed = grading.member if grading and grading.sealed_ns else None
        for index, member in enumerate(self.members):
            if member.instance:
                member.instance.guest.grading.set_mode(is_confined=True, is_sealed=index == sealed)

    @property
    def has_ended(self) -> bool:
        return isinstance(self.state, Ended)

    def require_alive(self) -> None:
        if self.has_ended:
            instance = self.state.instance
            raise SandboxNotFoundError(self.id, instance.lost if instance else None)

    @property
    def is_locked_by_caller(self) -> bool:
        return self._lock_holder is asyncio.current_task()

    async def run_exclusively(self, work: Callable[[], Awaitable[T]], *, wakes: bool = False) -> T:
        """Run `work` after the earlier operations, and to its end even if the caller leaves.

        `work` may call this again from the same task. A kill does not wait for the lock.
        """
        if self.is_locked_by_caller:
            self.require_alive()
            return await work()

        async def locked() -> T:
            try:
                async with self._lock:
                    self.require_alive()
                    self._lock_holder = asyncio.current_task()
                    try:
                        return await work()
                    finally:
                        self._lock_holder = None
            except AenvError:
                self.require_alive()  # the sandbox's end is the true cause
                raise
            finally:
                self.pending_resumes -= wakes

        self.pending_resumes += wakes
        return await self._operations.finish(locked())

    async def wait_for_operations(self) -> None:
        await self.run_exclusively(partial(asyncio.sleep, 0))

    async def keep_trying(
        self,
        call: Callable[[], Awaitable[object]],
        waits: Iterable[float],
        warning: str,
        lasting: tuple[type[AenvError], ...] = (),
    ) -> None:
        """Repeat `call` until it succeeds, raises one of `lasting`, or the sandbox ends."""

        def may_pass(error: Exception) -> bool:
            if self.has_ended or not isinstance(error, AenvError):
                return False
            if not isinstance(error, NotPausedError):  # a resume that is ahead may still fail
                logger.warning("%s: %s", warning, error)
            return not isinstance(error, lasting)

        with suppress(AenvError):
            await retry(call, waits, may_pass)

    def open_access(self) -> None:
        """Let frontends reach the guest, if the sandbox runs."""
        if isinstance(state := self.state, Running):
            for index, instance in enumerate(state.instance.members):
                self.members[index].access = GuestAccess(self.record.member(index), instance)
                instance.guest.watch_commands(self.members[index])
            self.apply_phase()

    def close_access(self, error: AenvError) -> None:
        for member in self.members:
            access, member.access = member.access, None
            if access:
                access.end(error)

    async def refresh_totals(self) -> None:
        """Add a fresh reading of each machine, if there are any, to the totals."""
        for member in self.members:
            await member.refresh_totals()

    @asynccontextmanager
    async def with_egress_of(self, record: Sandbox) -> AsyncIterator[None]:
        """Enforce the rules of a record that the block writes. A failure brings the old back."""

        async def enforce(egress: Egress) -> None:
            if (instance := self.state.instance) and not self.has_ended:
                await instance.set_egress(egress)

        try:
            await enforce(record.egress_in_force)
            yield
        except AenvError:
            await enforce(self.record.egress_in_force)
            raise

    @contextmanager
    def recording_failure(self, call: Literal["resume", "renewal", "rollback"]) -> Iterator[None]:
        """Note in the totals whether a valid call, which the episode depends on, has failed."""
        try:
            yield
        except (QuotaError, SandboxNotFoundError):  # the key's own limit, or the end says more
            raise
        except AenvError as error:
            self.totals = usage.with_call(self.totals, call, str(error))
            raise
        self.totals = usage.with_call(self.totals, call, None)

    def history(self) -> Record:
        account = usage.with_pause_so_far(self.totals.account, self.record, self._clock.now())
        history = replace(self.totals, account=account).record_of(self.record)
        return replace(history, log=self.log.tail(), last_process=self.members[0].last_process)

    @property
    def may_have_been_saved(self) -> bool:
        """Whether some snapshot may hold the sandbox's variables."""
        saved_env = self.state.snapshot.start.env
        is_in_origin = bool(self.record.group) or self.record.env.items() <= saved_env.items()
        return bool(self.last_saved_id) or is_in_origin

    async def save(
        self, saver: Saver, held: ExitStack, *, memory: bool, durable: bool = True
    ) -> Snapshot:
        """Take a snapshot of the machine, with the sandbox's variables and network rules."""
        instance, origin, record = self.state.instance, self.state.snapshot, self.record
        assert instance
        assert self.is_locked_by_caller
        env = {**origin.start.env, **record.env}
        base = replace(
            origin,
            files=origin.files_of(IMAGE, TEMPLATE, *origin.volume_roles(read_only=True)),
            start=replace(_started(origin.start), env=env),
            sidecar_starts=tuple(map(_started, origin.sidecar_starts)),
            egress=record.egress,
            ingress=record.ingress,
            host_oom_kills=sum(member.totals.account.host_oom_kills for member in self.members),
        )
        snapshot = await saver.save(
            instance,
            record.owner,
            base,
            held,
            memory_of=record.resources if memory else None,
            parents=[self.last_saved_id] if self.last_saved_id else [],
            durable=durable,
        )
        self.last_saved_id = snapshot.id
        return snapshot


def _started(start: StartSettings) -> StartSettings:
    """The start command has run once, and might not survive a second run on what it left."""
    return replace(start, start_command=None, ready_command=None)


Method = Callable[Concatenate[S, LiveSandbox, P], Coroutine[Any, Any, T]]


def exclusive(method: Method[S, P, T], *, wakes: bool = False) -> Method[S, P, T]:
    """Have a method run under the lock of its first argument. See `run_exclusively`."""

    @wraps(method)
    async def locked(self: S, sandbox: LiveSandbox, /, *args: P.args, **kwargs: P.kwargs) -> T:
        work = partial(method, self, sandbox, *args, **kwargs)
        return await sandbox.run_exclusively(work, wakes=wakes)

    return locked


def waking(method: Method[S, P, T]) -> Method[S, P, T]:
    """`exclusive`, for a method that may resume the sandbox. No save starts while it waits."""
    return exclusive(method, wakes=True)
