"""Running nftables commands."""

import errno
import json
import socket
import struct
import subprocess
from typing import Any

from aenv_core.host import _netlink as netlink
from aenv_core.host.programs import SYSTEM_PATH
from aenv_core.model.errors import SetupError

_GET_TABLE = 10 << 8 | 1
_GET_GENERATION = 10 << 8 | 16
_GENERATION_BYTES = slice(24, 28)  # of the reply, whose first attribute it is
_FAMILY_IP = 2


class NftablesError(OSError):
    """The kernel or nft refused a command."""


def run(commands: str) -> str:
    """Run commands as one transaction, in the calling thread's network namespace.

    Not through libnftables, which aborts a process that has 1,024 descriptors open.
    """
    return _nft("--file", "-", commands=commands)


def _nft(*arguments: str, commands: str = "") -> str:
    try:
        result = subprocess.run(
            ["nft", *arguments],
            input=commands.encode() + b"\n",
            env={"PATH": SYSTEM_PATH},
            capture_output=True,
            start_new_session=True,
            check=False,
        )
    except FileNotFoundError:
        raise SetupError("nft is missing: install the nftables package") from None
    if result.returncode:
        lines = result.stderr.decode(errors="replace").strip().splitlines()
        raise NftablesError("nftables: " + ": ".join(line.strip() for line in lines[:2]))
    return result.stdout.decode(errors="replace")


def listing(what: str, kind: str) -> list[dict[str, Any]]:
    """The objects of one kind that `nft list WHAT` shows."""
    items = json.loads(_nft("--json", f"list {what}"))["nftables"]
    return [item[kind] for item in items if kind in item]


def table_with_handles(name: str) -> str:
    """`name` starts with its family. The elements of sets, which may be many, are left out."""
    return _nft("--handle", "--terse", f"list table {name}")


def generation() -> int:
    """Changes with every change of any table. Cheap."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, netlink.NETLINK_NETFILTER) as channel:
        channel.send(request(_GET_GENERATION, bytes(4)))
        return int.from_bytes(channel.recv(256)[_GENERATION_BYTES])


def has_table(name: str) -> bool:
    """Of the `ip` family. Cheap, however large the host's rule set is."""
    value = name.encode() + b"\0"
    body = struct.pack("=B3xHH", _FAMILY_IP, 4 + len(value), 1) + value + bytes(-len(value) % 4)
    try:
        netlink.send(request(_GET_TABLE, body), netlink.NETLINK_NETFILTER)
    except OSError as error:
        if error.errno != errno.ENOENT:
            raise
        return False
    return True


def request(kind: int, body: bytes) -> bytes:
    return struct.pack("=IHH8x", 16 + len(body), kind, 1) + body


def remove_table(name: str) -> str:
    """Commands that also succeed if there is no such table."""
    return f"add table ip {name}\ndelete table ip {name}\n"
