"""A real node inside the test's process, whose backends can be made to fail. Needs root."""

import asyncio
import hashlib
import os
import shutil
import tempfile
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

from aenv_container.plugin import aenv_vmm
from aenv_core.builtin.filesystem.backend import PROVIDER as FILESYSTEM
from aenv_core.builtin.local import aenv_block_storage
from aenv_core.builtin.spread import SpreadScheduler
from aenv_core.catalog.database import Catalog
from aenv_core.guest.binary import agent_path
from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import AenvError
from aenv_core.model.keys import ADMIN
from aenv_core.node import open_node
from aenv_core.node_admin import teardown_node
from aenv_core.plugins.backends import Backends
from aenv_core.settings.schema import Settings

FAULTS = ("start", "flush", "freeze", "save", "put", "add", "change", "add_snapshot")
"""Methods of the VMM, its machines and the store, then queries on the catalog."""


class InjectedError(AenvError):
    pass


class _Faulty:
    def __init__(self, backend, node):
        self._backend, self._node = backend, node

    def __getattr__(self, name):
        if name == self._node.fault:
            raise InjectedError(f"{name} was made to fail")
        return getattr(self._backend, name)


class _FaultyVmm(_Faulty):
    async def start(self, spec):
        return _Faulty(await self.__getattr__("start")(spec), self._node)

    async def recover(self, wanted):
        found = await self._backend.recover(wanted)
        return {name: _Faulty(machine, self._node) for name, machine in found.items()}


class Node:
    def __init__(self, **settings):
        self.home = Path(tempfile.mkdtemp(prefix="aenv-test-", dir="/var/tmp")).resolve()
        self.settings = Settings(home_path=self.home, **settings)
        instance = hashlib.sha256(os.fsencode(self.home)).hexdigest()[:8]
        self.host = Host(self.home, self.settings.cache_path, instance, agent_path())
        self.fault = None
        self.events = []
        self._stack = AsyncExitStack()

    async def start(self):
        enter = self._stack.enter_async_context
        store, block_storage, vmm = [
            await enter(provider.open(provider.settings(), self.host))
            for provider in (FILESYSTEM, aenv_block_storage(), aenv_vmm())
        ]
        backends = Backends(
            _FaultyVmm(vmm, self),
            "container",
            block_storage,
            _Faulty(store, self),
            SpreadScheduler(),
            self.events.append,
        )
        platform = await enter(open_node(self.settings, self.host, backends, b"secret", "key"))
        self.sandboxes, self.templates = platform.sandboxes, platform.templates

    async def stop(self):
        await self._stack.aclose()

    async def build(self, name, recipe):
        build = await self.templates.register_build(ADMIN, name)
        await self.templates.start_build(ADMIN, build.id, recipe)
        while (build := await self.templates.get_build(ADMIN, build.id)).state == "building":
            await asyncio.sleep(0.05)
        assert not build.failure

    @contextmanager
    def failing(self, fault):
        run = Catalog.run

        async def run_or_fail(catalog, query, *arguments, **options):
            if getattr(query, "__name__", "") == fault:
                raise InjectedError(f"{fault} was made to fail")
            return await run(catalog, query, *arguments, **options)

        self.fault = fault
        try:
            with patch.object(Catalog, "run", run_or_fail):
                yield
        finally:
            self.fault = None

    async def aclose(self):
        try:
            await self.stop()
        finally:
            vmm = aenv_vmm()
            await asyncio.to_thread(vmm.teardown, vmm.settings(), self.host)
            await asyncio.to_thread(teardown_node, self.settings, self.host)
            shutil.rmtree(self.home)
