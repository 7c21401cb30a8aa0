"""What a machine of either VMM reports of its peak memory, and of itself while it is frozen."""

import socket
from contextlib import ExitStack
from dataclasses import replace

from aenv_core.host.namespaces import entered_network
from aenv_core.host.trials import lone_slot
from aenv_core.testing.vmm_rig import run, start_python

PORT = 7001
SERVING = f"""
import signal, socket
server = socket.create_server(('', {PORT}))
inner = socket.create_connection(('127.0.0.1', {PORT})), server.accept()
print('ready')
signal.pause()
"""
DIALLING = """
import signal, socket
outer = socket.create_connection(('{}', {}))
print('ready')
signal.pause()
"""


async def check_readings(rig, spec):
    """In a slot with no rules and no way out, whose gateway stands for the outside."""
    with ExitStack() as stack:
        slot = replace(spec.network, namespace=lone_slot(stack).namespace)
        machine = await rig.start(replace(spec, network=slot))

        async def when_frozen():
            await machine.freeze()
            usage = await machine.usage()
            await machine.thaw()
            return usage.has_programs, usage.has_connections

        await run(machine, "python3 -c \"b'x' * (60 << 20)\"")
        assert 60 << 20 < (await machine.measure()).peak_memory_bytes < 100 << 20
        assert await when_frozen() == (False, False)

        await start_python(machine, SERVING)
        assert await when_frozen() == (True, False)
        with slot.namespace.open("rb") as network, entered_network(network.fileno()):
            outside = stack.enter_context(socket.create_server((str(slot.gateway.ip), 0)))
        await start_python(machine, DIALLING.format(*outside.getsockname()))
        assert await when_frozen() == (True, True)
        await machine.stop()
