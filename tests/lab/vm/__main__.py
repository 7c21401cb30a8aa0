"""`python -m tests.lab.vm COMMAND...` runs a command where Firecracker works.

That is this host if its KVM is usable, and else the lab. With no command, it only checks that.
"""

import platform
import signal
import subprocess
import sys

from aenv_firecracker.probe import lack_of_kvm
from tests.lab.vm import emulator


def main(command):
    lack = lack_of_kvm()
    if lack and platform.machine() != "x86_64":
        return f"lab: NOT RUN, since {lack.message}, and only x86_64 can emulate it"
    if not command:
        return 0
    if not lack:
        return subprocess.call(command)
    print(f"Running in the emulated lab, since {lack.message}. Its timings are not hardware's.")
    sys.stdout.flush()
    return emulator.run(command)


signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its disk is removed
sys.exit(main(sys.argv[1:]))
