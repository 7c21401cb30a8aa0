"""The fake VMM passes the conformance suite, and that suite calls every method of the role."""

import inspect

import pytest_asyncio

from aenv_core.interfaces import vmm as role
from aenv_core.testing.fakes import FakeMachine, FakeVmm, open_fake_rig
from aenv_core.testing.vmm import BasicVmmSuite


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_rig():
    async with open_fake_rig() as rig:
        yield rig


class TestFakeVmm(BasicVmmSuite):
    pass


def public_methods(cls):
    return {name for name, _ in inspect.getmembers(cls, inspect.isfunction) if name[0] != "_"}


async def test_the_suite_calls_every_method_of_the_role(monkeypatch):
    uncalled = set()

    def watch(fake, name):
        method = getattr(fake, name)

        def watched(*arguments, **options):
            uncalled.discard((fake, name))
            return method(*arguments, **options)

        uncalled.add((fake, name))
        monkeypatch.setattr(fake, name, watched)

    for _, protocol in inspect.getmembers(role, inspect.isclass):
        if protocol.__module__ == role.__name__:
            for name in public_methods(protocol):
                watch(FakeVmm if protocol.__name__.endswith("Vmm") else FakeMachine, name)
    assert {(FakeVmm, "start"), (FakeMachine, "stop"), (FakeMachine, "trim")} < uncalled

    async with open_fake_rig() as rig:
        template = await rig.template("echo built > /opt/from-template")
        fixtures = {"rig": rig, "template": template, "frozen": False}
        for name in public_methods(BasicVmmSuite):
            if name.startswith("test_"):
                test = getattr(BasicVmmSuite(), name)
                await test(*(fixtures[each] for each in inspect.signature(test).parameters))
                await rig.stop_all()
    assert not uncalled
