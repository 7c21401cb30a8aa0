"""Ends the VMs whose guests have stopped while Firecracker runs on. All calls block.

A VM ends when its guest reboots, which a panic does too. But a guest can halt or power off, be
told not to reboot, or hang on the way. And Firecracker never exits if a request reaches its API
just as the guest reboots: it waits for the thread that waits for its answer.
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from aenv_firecracker.vm import Vm

LOOK_SECONDS = 1

_ANSWER_SECONDS = 5
_AT_ONCE = 32


class DeathWatch:
    """Reads only the consoles that have changed, and asks only guests that said last words."""

    def __init__(self) -> None:
        self._alive_at: dict[Vm, int] = {}
        """When each one's console had last changed, as of a look that found it alive."""

    def visit(self, vms: Iterable[Vm]) -> None:
        stamps = {vm: vm.console_changed_at() for vm in vms}
        self._alive_at = {vm: at for vm, at in stamps.items() if self._alive_at.get(vm) == at}
        changed = {vm: at for vm, at in stamps.items() if vm not in self._alive_at}
        suspects = [vm for vm in changed if vm.journal().has_last_words]
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            answers = list(threads.map(_answers_or_is_ended, suspects, map(changed.get, suspects)))
        for vm, has_answered in zip(suspects, answers, strict=True):
            if not has_answered:
                del changed[vm]
        self._alive_at |= changed


def _answers_or_is_ended(vm: Vm, changed_at: int | None) -> bool:
    """Returns whether it answered. Root in the guest can print last words and live on."""
    if not vm.steering.acquire(blocking=False):
        return False
    try:
        if vm.is_paused:
            return False
        with suppress(OSError):
            try:
                vm.control.status(_ANSWER_SECONDS)
            except TimeoutError:
                if vm.console_changed_at() == changed_at:  # or it is still printing its trace
                    vm.kill_as_stopped()
                return False
            return True
        return False
    finally:
        vm.steering.release()
