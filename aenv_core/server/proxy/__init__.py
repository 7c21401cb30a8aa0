"""The port proxy: passes HTTP and WebSocket traffic to a sandbox's ports."""

from aenv_core.server.proxy.port_proxy import PortProxy
from aenv_core.server.proxy.protocol import HttpProtocol

__all__ = ["HttpProtocol", "PortProxy"]
