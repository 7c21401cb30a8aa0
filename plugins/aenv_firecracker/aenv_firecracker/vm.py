"""One microVM. All calls block.

A VM is frozen in two steps. The guest's init freezes the sandbox's processes, and then Firecracker
pauses the VM. So the VM can run for a moment to write back its disk, while the sandbox does not.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from ipaddress import IPv4Address
from pathlib import Path

from pydantic import BaseModel

from aenv_core.host.cgroups import Cgroup
from aenv_core.host.files import clone, punch_hole
from aenv_core.host.processes import wait_for_exit
from aenv_core.model.errors import CannotSaveError
from aenv_core.model.machine import Reading, Usage
from aenv_firecracker import requests
from aenv_firecracker.control import Control, InitCall
from aenv_firecracker.host_profile import HostProfile
from aenv_firecracker.jail import Jail
from aenv_firecracker.memory import PAGES_FORMAT, MemorySaver
from aenv_firecracker.vm_log import VmLog

# A guest that starves its init must not keep itself from being paused.
_FREEZE_SECONDS = 5
_FLUSH_TIMEOUTS = 10
_MEASURE_SECONDS = 1
_EXIT_SECONDS = 30


def memory_limit(memory_mb: int) -> int:
    """A VM's cgroup limit, with room for Firecracker, page tables, and writes on their way."""
    return (memory_mb + memory_mb // 32 + 256) << 20


class VmRecord(BaseModel):
    """What a later server needs to take a VM over."""

    version: int = 1
    jail: Jail
    origin: HostProfile
    state_format: str
    disk: Path
    link_name: str
    memory_mb: int
    is_tracked: bool
    is_restored: bool


class Vm:
    def __init__(
        self,
        record: VmRecord,
        stem: Path,
        cgroup: Cgroup,
        pidfd: int,
        cleanup: ExitStack,
        timeout_seconds: float,
    ) -> None:
        """`pidfd` is the warden's. `cleanup` removes the cgroup, and the files `stem`.*."""
        self.pidfd = pidfd
        self.cgroup = cgroup
        self.jail = record.jail
        self.disk = record.disk
        self.memory_mb = record.memory_mb
        self.control = Control(record.jail.connect, timeout_seconds)
        self.state_lock = threading.Lock()
        """Held to change `is_paused` or the balloon."""
        self.is_paused = False
        self.balloon_mb = 0
        self.group_address: IPv4Address | None = None
        """Set when this server has had the VM join a group."""
        self._record = record
        self._log_path = stem.with_suffix(".journal")
        self._saver = MemorySaver(
            record.jail, stem.with_suffix(".saved"), record.link_name, record.origin
        )
        self._cleanup = cleanup
        self._frozen_with: list[int] = []
        """Init's answer to the last freeze: whether programs run, and have outside connections."""
        self._is_flushed = False
        self._has_lost_writes = False
        self._has_stopped = False
        self._may_have_given_back = record.origin.version.reports_free_pages

    def take_over(self) -> None:
        """The last server may have died while the balloon was inflated."""
        reply = self.jail.send(requests.to_size_balloon(0), requests.to_describe())
        self.is_paused = isinstance(reply, dict) and reply.get("state") == "Paused"
        self._may_have_given_back = True

    def read_log(self) -> VmLog:
        return VmLog(self._log_path)

    def console_changed_at(self) -> int:
        with suppress(OSError):
            return self._log_path.stat().st_mtime_ns
        return 0

    def kill_as_stopped(self) -> None:
        """Kill Firecracker after its guest stopped by itself, and report that as the cause."""
        self._has_stopped = True
        self.jail.kill()

    def why_it_ended(self) -> str:
        if self._has_stopped:
            return self.read_log().guest_stop_cause()
        with suppress(OSError):
            if self.cgroup.usage().oom_kills:
                return "the host killed Firecracker for want of memory"
        return self.read_log().cause()

    def wait_for_end(self) -> None:
        """Once the warden has gone, the log is complete and the tap is removed."""
        wait_for_exit(self.pidfd, _EXIT_SECONDS)

    def usage(self) -> Usage:
        unsaved = self.memory_mb << 20
        # A page that was given back still counts as changed, and a diff writes its zeros.
        if self._record.is_tracked and not self._may_have_given_back and self._saver.can_diff():
            unsaved = self.cgroup.anonymous_bytes()
        programs, connections, *_ = [*self._frozen_with, True, False]  # if init has not said
        return replace(
            self.cgroup.usage(),
            unsaved_bytes=unsaved,
            has_programs=self.is_paused and bool(programs),
            has_connections=self.is_paused and bool(connections),
        )

    def measure(self) -> Reading:
        status = self.control.status(_MEASURE_SECONDS)
        used = status.total_bytes - status.available_bytes - status.balloon_bytes
        return Reading(
            self.cgroup.cpu_seconds(),
            max(used, 0),
            status.cached_bytes,
            status.disk_bytes,
            status.disk_total_bytes,
            status.oom_kills,
            peak_memory_bytes=status.peak_bytes,
        )

    def read_layers(self, request: bytes) -> bytes:
        return self.control.read_layers(request)

    def favour(self, is_favoured: bool) -> None:
        """A microVM is pinned to no core, so its cgroup's weight is all that it needs."""

    def has_lost_writes(self) -> bool:
        """The guest sees a write that the host refuses at once. Only the host sees a later loss."""
        with suppress(FileNotFoundError), self.disk.open("rb", buffering=0) as disk:
            try:
                os.fdatasync(disk.fileno())
            except OSError:  # the kernel reports this only once
                self._has_lost_writes = True
        with suppress(OSError):
            if not self.is_paused and self.control.status(_FREEZE_SECONDS).lost_writes:
                self._has_lost_writes = True
        return self._has_lost_writes

    def size_balloon(self, size_mb: int) -> None:
        """The caller must hold `state_lock`."""
        if size_mb != self.balloon_mb:
            self.jail.send(requests.to_size_balloon(size_mb))
            self.balloon_mb, self._may_have_given_back = size_mb, True

    def flush(self) -> None:
        if not self.is_paused:
            self._write_back(InitCall.FLUSH)

    def ask_while_writing(self, operation: InitCall) -> list[int]:
        """Init may be writing gigabytes back, so the wait goes on while the disk changes."""
        for _ in range(_FLUSH_TIMEOUTS - 1):
            written_at = self.disk.stat().st_mtime_ns
            try:
                return self.control.ask(operation)
            except TimeoutError:
                if self.disk.stat().st_mtime_ns == written_at:
                    raise
        return self.control.ask(operation)

    def _write_back(self, operation: InitCall) -> None:
        try:
            self.ask_while_writing(operation)
        except TimeoutError as error:
            raise CannotSaveError(f"the sandbox does not write back its disk: {error}") from error

    def freeze(self) -> None:
        with self.state_lock:
            if self.is_paused:
                return
            self.size_balloon(0)
            self._frozen_with = []
            try:
                with suppress(TimeoutError):
                    said = self.control.ask(InitCall.FREEZE, seconds=_FREEZE_SECONDS)
                    self._frozen_with = said[:2]
                self.jail.send(requests.to_pause())
            except OSError:
                with suppress(OSError):
                    self.control.ask(InitCall.THAW)
                raise
            self.is_paused = True

    def thaw(self) -> None:
        with self.state_lock:
            self._is_flushed = False
            if self.is_paused:
                self.jail.send(requests.to_resume())
                self.is_paused = False
            self.ask_while_writing(InitCall.THAW)

    @contextmanager
    def _init_running(self) -> Iterator[None]:
        if not self.is_paused:
            raise OSError("it is not frozen")
        self.jail.send(requests.to_resume())
        try:
            yield
        finally:
            self.jail.send(requests.to_pause())

    def flush_frozen(self) -> None:
        if not self._is_flushed:
            with self._init_running():
                self._write_back(InitCall.FREEZE_AND_FLUSH)
            self._is_flushed = True

    def save(self, disk: Path, memory: Path | None) -> dict[str, str]:
        record = self._record
        self.flush_frozen()
        clone(record.disk, disk)
        if not memory:
            return {}
        # On cgroup v1, pages that wait for the disk could otherwise get Firecracker killed.
        self.cgroup.limit_memory(memory_limit(self.memory_mb) + (self.memory_mb << 20))
        try:
            self._saver.save(
                memory, record.state_format, tracked=record.is_tracked, restored=record.is_restored
            )
        finally:
            with suppress(OSError):  # v1 refuses while those pages wait
                self.cgroup.limit_memory(memory_limit(self.memory_mb))
        if (memory / requests.PAGES).stat().st_size != self.memory_mb << 20:
            raise OSError("Firecracker wrote a memory file of the wrong size")
        return {requests.STATE: record.state_format, requests.PAGES: PAGES_FORMAT}

    def let_go(self) -> None:
        self.control.drop_early_call()
        os.close(self.pidfd)

    def stop(self, *, keep_disk: bool) -> OSError | None:
        """Returns what kept the disk from being saved."""
        with self._cleanup:
            self._cleanup.callback(self.let_go)
            try:
                try:
                    free = self._seal() if keep_disk else None
                finally:
                    self.jail.kill()
                    self.wait_for_end()
                if free is not None:
                    _keep_disk(self.disk, free)
            except OSError as error:
                return error
        return None

    def _seal(self) -> list[int]:
        with self.state_lock:
            if self.is_paused:
                self.jail.send(requests.to_resume())
            return self.ask_while_writing(InitCall.SEAL)


def _keep_disk(disk: Path, free: list[int]) -> None:
    """`free` has the offset and length of each unused range, as the guest reports them."""
    with disk.open("r+b", buffering=0) as file:
        size = os.fstat(fd := file.fileno()).st_size
        for offset, length in zip(free[::2], free[1::2], strict=False):
            if 0 < length <= size - offset:
                punch_hole(fd, offset, length)
        os.fchown(fd, 0, 0)
        os.fdatasync(fd)  # raises for writes that the host has lost
