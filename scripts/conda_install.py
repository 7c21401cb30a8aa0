"""Installs conda-forge's packages in a folder. `install_from_conda` in common.sh runs it."""

import argparse
import asyncio
import os

import rattler

_CHANNELS = ["conda-forge"]


async def newest(gateway: rattler.Gateway, name: str) -> rattler.RepoDataRecord:
    found = await gateway.query(_CHANNELS, [rattler.Subdir.current()], [name], recursive=False)
    if not (records := [record for source in found for record in source]):
        raise SystemExit(f"conda-forge has no {name} for {rattler.Subdir.current()}")
    return max(records, key=lambda record: (record.version, record.build_number))


async def install(folder: str, packages: list[str], alone: bool) -> None:
    gateway = rattler.Gateway()
    if alone:
        records = [await newest(gateway, name) for name in packages]
    else:
        host = rattler.VirtualPackage.detect()
        records = await rattler.solve(_CHANNELS, packages, gateway, virtual_packages=host)
    await rattler.install(records, folder, show_progress=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("packages", nargs="+")
    parser.add_argument("--no-deps", action="store_true")
    arguments = parser.parse_args()
    asyncio.run(install(arguments.folder, arguments.packages, arguments.no_deps))
    # A thread of rattler's can still call into Python as that shuts down, which aborts the process.
    os._exit(0)
