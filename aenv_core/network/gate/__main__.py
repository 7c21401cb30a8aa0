"""The gate's process. Its stdin is a listening socket; its arguments are its log and cgroups."""

import asyncio
import logging
import socket
import sys
from pathlib import Path

from aenv_core.host.daemons import become_daemon
from aenv_core.importing import importing


def main(log: str, *cgroup_files: str) -> None:
    with importing():
        from aenv_core.network.gate.control import Gate

    gate = Gate()
    become_daemon(cgroup_files, Path(log))
    try:
        asyncio.run(gate.serve(socket.socket(fileno=sys.stdin.fileno())))
    except Exception:
        logging.exception("The gate failed")


if __name__ == "__main__":
    main(*sys.argv[1:])
