"""The host's own programs. A service's PATH often lacks the `sbin` folders."""

import os
import shutil

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def find_program(name: str) -> str | None:
    return shutil.which(name, path=f"{SYSTEM_PATH}:{os.environ.get('PATH', '')}")
