"""Running nftables commands through its library, which spares a process for each."""

import ctypes
import errno
import functools
import json
import socket
import struct
import threading
from typing import Any

from aenv_core.host import netlink
from aenv_core.model.errors import SetupError

_OUTPUT_JSON = 1 << 4
_GET_TABLE = 10 << 8 | 1
_FAMILY_IP = 2

# The library keeps global state.
_lock = threading.Lock()


class NftablesError(OSError):
    """The kernel or the library refused a command."""


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libnftables.so.1")
    except OSError:
        raise SetupError("libnftables is missing: install the nftables package") from None
    library.nft_ctx_new.restype = ctypes.c_void_p
    library.nft_ctx_get_output_buffer.restype = ctypes.c_char_p
    library.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
    return library


def run(commands: str, output_flags: int = 0) -> str:
    """Run commands as one transaction, in the calling thread's network namespace."""
    library = _library()
    with _lock:
        # The library ends the process if it cannot open this socket, so find that out first.
        socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, netlink.NETLINK_NETFILTER).close()
        context = ctypes.c_void_p(library.nft_ctx_new(0))
        try:
            library.nft_ctx_buffer_output(context)
            library.nft_ctx_buffer_error(context)
            library.nft_ctx_output_set_flags(context, output_flags)
            if library.nft_run_cmd_from_buffer(context, commands.encode()) != 0:
                lines = library.nft_ctx_get_error_buffer(context).decode().strip().splitlines()
                raise NftablesError("nftables: " + ": ".join(line.strip() for line in lines[:2]))
            return str(library.nft_ctx_get_output_buffer(context).decode(errors="replace"))
        finally:
            library.nft_ctx_free(context)


def listing(what: str, kind: str) -> list[dict[str, Any]]:
    """The objects of one kind that `nft list WHAT` shows."""
    items = json.loads(run(f"list {what}", _OUTPUT_JSON))["nftables"]
    return [item[kind] for item in items if kind in item]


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
