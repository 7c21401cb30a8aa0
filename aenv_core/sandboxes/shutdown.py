"""Tells a shutdown of the host, which ends every machine, from a stop of the server alone."""

import asyncio
import os
import subprocess

_ANSWER_SECONDS = 10


async def is_host_stopping() -> bool:
    """Known only to a service of systemd, which sends the same SIGTERM in both cases."""
    if "INVOCATION_ID" not in os.environ:
        return False
    command = ["systemctl", "is-system-running"]
    try:
        result = await asyncio.to_thread(
            subprocess.run, command, capture_output=True, timeout=_ANSWER_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return result.stdout.strip() == b"stopping"
