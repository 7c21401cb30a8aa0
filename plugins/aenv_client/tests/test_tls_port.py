"""A URL with http:// for a port that has TLS."""

import ssl
import threading
from contextlib import suppress
from socketserver import BaseRequestHandler, TCPServer

import pytest
from click.testing import CliRunner

from aenv_client import AsyncClient
from aenv_client.errors import UnreachableError
from aenv_core.cli import main

HINT = "begin the URL with https://"


class Handshake(BaseRequestHandler):
    def handle(self):
        with suppress(OSError):
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).wrap_socket(self.request, server_side=True)


@pytest.fixture
def url():
    with TCPServer(("127.0.0.1", 0), Handshake) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def test_a_command_names_the_cure(url):
    result = CliRunner().invoke(main, ["list"], env={"E2B_API_URL": url, "E2B_API_KEY": "key"})
    assert HINT in result.stderr


async def test_the_async_client_names_the_cure(url):
    async with AsyncClient(url, "key") as client:
        with pytest.raises(UnreachableError, match=HINT):
            await client.prefetch(["base"])
