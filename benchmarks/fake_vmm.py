"""`aenv`, with the fake VMM in place of the home's own, so that a server's work is all there is."""

from collections import ChainMap
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

from aenv_core.cli import main
from aenv_core.interfaces.provider import Host
from aenv_core.model.machine import MachineSpec
from aenv_core.plugins.vmm_choice import VmmOffer, choose_vmm
from aenv_core.testing.fakes.guest import FakeGuest
from aenv_core.testing.fakes.vmm import FakeVmm

_FILES = {"/etc/mtab": b"", "/etc/passwd": b"root:x:0:0::/root:/bin/sh\n"}


class _DisklessVmm(FakeVmm):
    def load_guest(self, spec: MachineSpec) -> FakeGuest:
        """The disks are real ones, which a fake guest cannot read."""
        return FakeGuest(ChainMap({}, _FILES))


def _choose_fake(offers: Sequence[VmmOffer], host: Host) -> VmmOffer:
    """It keeps the real one's name, for which the templates were built."""
    real = choose_vmm(offers, host)
    provider = replace(real.provider, open=lambda *_: nullcontext(_DisklessVmm()))
    return replace(real, provider=provider)


if __name__ == "__main__":
    with (
        patch("aenv_core.server.service.choose_vmm", _choose_fake),
        # As a real template does, the guest has every file that a start would write.
        patch("aenv_core.testing.fakes._agent.FakeAgent._settle", lambda *_: b""),
    ):
        main()
