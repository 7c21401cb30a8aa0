"""Accepts connections through a shortage of descriptors or memory."""

import asyncio
import logging
import socket

logger = logging.getLogger(__name__)


async def accept(listener: socket.socket) -> socket.socket:
    while True:
        try:
            return (await asyncio.get_running_loop().sock_accept(listener))[0]
        except OSError as error:
            logger.warning("Cannot accept a connection: %s", error)
            await asyncio.sleep(1)
