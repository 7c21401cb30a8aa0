from aenv_core.testing.vmm import VmmSuite


class TestContainer(VmmSuite):
    pass
