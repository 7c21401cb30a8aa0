"""Installs conda-forge's Node in the folder that the first argument names."""

import asyncio
import os
import sys

import rattler


async def install(folder: str) -> None:
    host = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], ["nodejs=24"], virtual_packages=host)
    await rattler.install(records, folder, show_progress=False)


asyncio.run(install(sys.argv[1]))
# A thread of rattler's can still call into Python as that shuts down, which aborts the process.
os._exit(0)
