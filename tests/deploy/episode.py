"""An episode through E2B's SDK, whose sandbox has a process with a secret only in its memory."""

import httpx
from e2b import Sandbox

from tests.deploy.containers import wait_until
from tests.support.cluster import HUB

_KEEPER = """
import secrets, socket
secret, listener = secrets.token_hex(16).encode(), socket.create_server(("127.0.0.1", 7000))
while True:
    with listener.accept()[0] as connection:
        connection.sendall(secret)
"""
_ASK = "until cat </dev/tcp/127.0.0.1/7000; do sleep 0.1; done 2>/dev/null"


def sdk_options(url, api_key):
    return {"api_url": url, "sandbox_url": url, "api_key": api_key}


def wait_for_base(options):
    def is_ready():
        headers = {"x-api-key": options["api_key"]}
        reply = httpx.get(f"{options['api_url']}/templates/base", headers=headers, timeout=60)
        builds = reply.json()["builds"] if reply.is_success else []
        return any(build["status"] == "ready" for build in builds)

    wait_until(is_ready)


class Episode:
    def __init__(self, site, options):
        self._site = site
        wait_for_base(options)
        sandbox = Sandbox.create(timeout=3600, **options)
        sandbox.files.write("keeper.py", _KEEPER)
        sandbox.commands.run("python3 keeper.py", background=True, timeout=0).disconnect()
        self.id, self._secret = sandbox.sandbox_id, sandbox.commands.run(_ASK).stdout
        assert len(self._secret) == 32

    def check(self, options):
        """Its memory, its disk and its way out are as they were."""
        sandbox = Sandbox.connect(self.id, timeout=3600, **options)
        assert sandbox.commands.run(_ASK).stdout == self._secret
        assert sandbox.files.read("keeper.py") == _KEEPER
        sandbox.commands.run(f": </dev/tcp/{HUB}/{self._site.postgres.port}")
        return sandbox
