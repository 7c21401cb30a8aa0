import selectors
import socket
from contextlib import ExitStack
from pathlib import Path

from tests.support.client import ONE_WORKER, output
from tests.support.envd import status_kb, wait_until

SIZE = 16_000_000


def test_unfinished_bodies_are_refused_past_the_budget_and_the_server_serves_on(make_client):
    client = make_client(ONE_WORKER)
    sandbox, server = client.create(timeout=900), client.server
    status = Path(f"/proc/{server.pid}/status")
    head = f"POST /sandboxes HTTP/1.1\r\nhost: a\r\nx-api-key: {server.api_key}\r\n"
    unfinished = f"{head}content-length: {SIZE}\r\n\r\n".encode() + b" " * (SIZE - 1)
    before_kb = status_kb(status.read_text(), "VmRSS")
    with ExitStack() as stack:
        address, selector = ("127.0.0.1", server.port), selectors.PollSelector()
        for _ in range(30):
            connection = stack.enter_context(socket.create_connection(address, 120))
            connection.sendall(unfinished)
            selector.register(connection, selectors.EVENT_READ)

        def answered():
            return [key.fileobj for key, _ in selector.select(0)]

        wait_until(lambda: len(answered()) >= 23)  # one key has half of the budget
        assert {each.recv(12) for each in answered()} == {b"HTTP/1.1 429"}
        assert status_kb(status.read_text(), "VmRSS") - before_kb < 256 << 10
        assert output(sandbox, "echo served") == "served"
        large = client.http.post("/sandboxes", content=b'{"templateID": "base"}'.ljust(SIZE))
        assert large.status_code == 201
