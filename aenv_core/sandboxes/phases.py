"""Takes a sandbox through an episode's phases. docs/rewards.md says what each one does."""

import asyncio
import os
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace

from aenv_core.catalog.sandboxes import Grading
from aenv_core.clock import Clock
from aenv_core.machines.instance import Instance
from aenv_core.model.episode import MAX_SCRIPT_CHARACTERS, Phase, PhaseChange, PhaseSpan
from aenv_core.model.errors import AenvError, InvalidRequestError, SandboxPausedError
from aenv_core.model.record import Problem
from aenv_core.model.traffic import Traffic
from aenv_core.network.interface import Network
from aenv_core.peers.calls import Peers
from aenv_core.sandboxes import starvation, usage
from aenv_core.sandboxes.defence import Defence
from aenv_core.sandboxes.download_watch import DownloadWatch, first_that_counts
from aenv_core.sandboxes.lifecycle import SandboxLifecycle
from aenv_core.sandboxes.live import LiveSandbox, exclusive
from aenv_core.sandboxes.member import EndedCommand
from aenv_core.sandboxes.states import Running, State
from aenv_core.sandboxes.turns import Turns
from aenv_core.settings.workloads import SandboxSettings
from aenv_core.tampering.reward_files import TEST_SCRIPT

_HARMLESS_PAUSE_SECONDS = 5
_HARMLESS_HOLD_UP_SHARE = 0.05


@dataclass(eq=False)
class _Verifying:
    """What only this server knows of a verifier that is under way."""

    downloads: DownloadWatch
    lapse: asyncio.TimerHandle
    has_lapsed: bool = False
    script: EndedCommand | None = None
    stopped_at: float | None = None
    """Since when its sandbox has not been running."""

    def note_exit(self, ended: EndedCommand) -> None:
        if TEST_SCRIPT in ended.process.command and "chmod" not in ended.process.command:
            self.script = ended


@dataclass(eq=False, repr=False)
class Phases:
    _settings: SandboxSettings
    _lifecycle: SandboxLifecycle
    _network: Network
    _clock: Clock
    _peers: Peers
    _verifying: dict[LiveSandbox, _Verifying] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.turns = Turns(self._settings.grading_cpus or len(os.sched_getaffinity(0)), self._peers)
        self._lifecycle.watch(self._follow_state)

    async def change(self, sandbox: LiveSandbox, index: int, change: PhaseChange) -> None:
        if len(change.verifier.script) > MAX_SCRIPT_CHARACTERS:
            raise InvalidRequestError(f"the script exceeds {MAX_SCRIPT_CHARACTERS} characters")
        if change.no_reward:
            # A client can see a machine's death before the server, and must not blame the policy.
            with suppress(AenvError):  # the sandbox has then ended, for its true cause
                await _running(sandbox, index).guest.ping()
        _running(sandbox, index)
        if change.phase != Phase.VERIFIER or sandbox.record.phase == Phase.VERIFIER:
            return await self._change(sandbox, index, change, 0)
        await sandbox.refresh_totals()
        self._note_outcome(sandbox, change)  # the wait for a turn is no part of the last phase
        asked_at = self._clock.monotonic()
        try:
            async with AsyncExitStack() as stack:
                if change.timed_out and self.turns.would_wait(sandbox.members[index].size.cpus):
                    await self._hold_still(stack, _running(sandbox, index))
                await self.turns.wait(sandbox, sandbox.members[index].size.cpus)
            queued = self._clock.monotonic() - asked_at
            await self._change(sandbox, index, replace(change, timed_out=False), queued)
        finally:
            if sandbox not in self._verifying:
                self.turns.give_back(sandbox)

    async def _hold_still(self, stack: AsyncExitStack, instance: Instance) -> None:
        """An agent whose time is up must not work on while its verifier waits."""
        with suppress(AenvError):  # the guest's own doing, which the seal then meets too
            await stack.enter_async_context(instance.guest.grading.holding_still())

    @exclusive
    async def _change(
        self, sandbox: LiveSandbox, index: int, change: PhaseChange, queued: float
    ) -> None:
        instance, main = _running(sandbox, index), sandbox.members[0]
        if change.phase == sandbox.record.phase:
            self._note_outcome(sandbox, replace(change, timed_out=False))
        else:
            await sandbox.refresh_totals()
            self._note_outcome(sandbox, change)
            if grading := main.totals.grading:
                await self._end_verifier(sandbox, grading)
        for member in sandbox.members if change.excused else ():
            member.totals = usage.without_excused(member.totals, change.excused)
        if change.phase == sandbox.record.phase:
            await self._lifecycle.update(sandbox, sandbox.record)
            return
        grading, earlier = None, main.totals
        try:
            if change.phase == Phase.AGENT:
                await instance.guest.grading.guard()
            elif change.phase == Phase.VERIFIER:
                _favour(sandbox, True)
                grading = await Defence(sandbox.members[index], instance, change.verifier).begin(
                    index
                )
                await sandbox.refresh_totals()
                self._begin_verifying(sandbox, grading)
            earlier = main.totals
            span = PhaseSpan(change.phase, self._clock.now(), _waited(sandbox), queued)
            main.totals = usage.with_phase(earlier, span, grading)
            record = replace(sandbox.record, phase=change.phase)
            async with sandbox.with_egress_of(record):
                await self._lifecycle.update(sandbox, record)
        except BaseException:
            account = replace(main.totals.account, phases=earlier.account.phases)
            main.totals = replace(main.totals, account=account, grading=None)
            self._stop_verifying(sandbox)
            instance.guest.grading.set_mode(is_confined=bool(sandbox.record.phase), is_sealed=False)
            raise
        sandbox.log.note("info", f"The phase {change.phase} began", event="phase")

    def _note_outcome(self, sandbox: LiveSandbox, change: PhaseChange) -> None:
        main = sandbox.members[0]
        if change.failure:
            main.note_problem(Problem.INTERRUPTED, f"its client says: {change.failure}")
        if change.no_reward:
            main.note_problem(Problem.NO_REWARD, f"its verifier gave no reward: {change.no_reward}")
        if not change.timed_out:
            return
        what, (seconds, waited) = f"its {main.phase}'s phase", self._so_far(sandbox)
        main.note_starvation(starvation.at_time_limit(what, seconds, waited))
        # The keeper hides a restart from the client, whose time limit runs on.
        if (lost := _span(sandbox).held_up_seconds) > _HARMLESS_HOLD_UP_SHARE * seconds:
            words = f"timed out after {seconds:.1f} s, of which restarts or pauses took {lost:.1f}"
            main.note_problem(Problem.INTERRUPTED, f"{what} {words}")

    def _so_far(self, sandbox: LiveSandbox) -> tuple[float, float]:
        """How long the present phase has lasted, and for how long of that it waited for CPU."""
        span = _span(sandbox)
        seconds = (self._clock.now() - span.began_at).total_seconds()
        return seconds, _waited(sandbox) - span.cpu_wait_seconds

    async def _end_verifier(self, sandbox: LiveSandbox, grading: Grading) -> None:
        main, member = sandbox.members[0], sandbox.members[grading.member]
        verifying = self._verifying[sandbox]
        main.note_starvation(starvation.of_verifier(*self._so_far(sandbox)))
        defence = Defence(member, _running(sandbox, grading.member), grading.verifier)
        await defence.end(grading, verifying.script)
        main.totals = replace(main.totals, grading=None)
        sandbox.apply_phase()
        self._stop_verifying(sandbox)
        await member.refresh_traffic()  # with the downloads that the verifier's end has cut
        log = member.totals.account.traffic.get(Phase.VERIFIER, Traffic())
        if failures := verifying.downloads.failures(log):
            with suppress(AenvError):  # the guest is broken, which `defence` has noted
                scene, leftovers = await defence.scene(None), grading.has_leftovers
                failure = await first_that_counts(failures, scene, has_leftovers=leftovers)
                if failure and failure.is_by_rule:
                    words = f"{failure.words}: the network rules forbid it"
                    member.note_problem(Problem.DOWNLOAD_FORBIDDEN, words)
                elif failure:
                    member.note_problem(Problem.DOWNLOAD_FAILED, failure.words)

    def _begin_verifying(self, sandbox: LiveSandbox, grading: Grading) -> _Verifying:
        def lapse() -> None:
            verifying.has_lapsed = True
            self._follow_state(sandbox, sandbox.state)

        timer = asyncio.get_running_loop().call_later(self._settings.max_grading_seconds, lapse)
        downloads = DownloadWatch(self._network, lambda: sandbox.record.egress_in_force)
        verifying = self._verifying[sandbox] = _Verifying(downloads, timer)
        sandbox.members[grading.member].on_exit = verifying.note_exit
        return verifying

    def _stop_verifying(self, sandbox: LiveSandbox) -> None:
        if verifying := self._verifying.pop(sandbox, None):
            verifying.lapse.cancel()
            verifying.downloads.follow(None)
        for member in sandbox.members:
            member.on_exit = None
        _favour(sandbox, False)
        self.turns.give_back(sandbox)

    def _follow_state(self, sandbox: LiveSandbox, _earlier: State) -> None:
        """A verifier has its turn and its CPUs while it runs, also after a resume or a restart."""
        grading = sandbox.members[0].totals.grading
        if sandbox.has_ended:
            return self._stop_verifying(sandbox) if grading else self.turns.give_back(sandbox)
        if not grading:
            return None
        member = sandbox.members[grading.member]
        if not (verifying := self._verifying.get(sandbox)):
            verifying = self._begin_verifying(sandbox, grading)
            verifying.downloads.has_gap = bool(member.instance and grading.verifier.script)
        verifying.downloads.follow(member.instance)
        self._follow_pause(sandbox, verifying)
        has_turn = isinstance(sandbox.state, Running) and not verifying.has_lapsed
        _favour(sandbox, has_turn)
        if has_turn:
            return self.turns.take(sandbox, member.size.cpus)
        return self.turns.give_back(sandbox)

    def _follow_pause(self, sandbox: LiveSandbox, verifying: _Verifying) -> None:
        """Tests read the clock, which runs on while their sandbox stands still."""
        now, since = self._clock.monotonic(), verifying.stopped_at
        if not isinstance(sandbox.state, Running):
            verifying.stopped_at = now if since is None else since
            return
        verifying.stopped_at = None
        if since is None:
            return
        main, seconds = sandbox.members[0], now - since
        main.totals = usage.with_hold_up(main.totals, seconds, self._clock.now())
        if seconds >= _HARMLESS_PAUSE_SECONDS:
            main.note_problem(Problem.INTERRUPTED, f"its verifier stood still for {seconds:.0f} s")

    def close(self) -> None:
        for sandbox in list(self._verifying):
            self._stop_verifying(sandbox)


def _running(sandbox: LiveSandbox, index: int) -> Instance:
    sandbox.require_alive()
    if not isinstance(state := sandbox.state, Running):
        raise SandboxPausedError(sandbox.id)
    return state.instance.members[index]


def _favour(sandbox: LiveSandbox, is_favoured: bool) -> None:
    """All members, since a verifier may time the services that it tests."""
    for member in sandbox.members:
        if member.instance:
            member.instance.favour(is_favoured)


def _span(sandbox: LiveSandbox) -> PhaseSpan:
    first = PhaseSpan(Phase.AGENT, sandbox.record.started_at)
    return (first, *sandbox.members[0].totals.account.phases)[-1]


def _waited(sandbox: LiveSandbox) -> float:
    """The members' waits may overlap, so their sum errs towards an invalid reward."""
    return sum(member.totals.account.cpu_wait_seconds for member in sandbox.members)
