"""A whole cluster in network namespaces with no route out, for tests and benchmarks. Needs root.

The caller, the gateways, PostgreSQL and the S3 server are on a hub. Each node has a namespace.
"""

import itertools
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import httpx

from aenv_core.host.namespaces import entered_network
from tests.support.network import Stack
from tests.support.postgres import Postgres
from tests.support.s3 import S3Server
from tests.support.server import AENV, Server

HUB = "11.1.0.1"
QUICK = {
    "AENV_CLUSTER__HEARTBEAT_SECONDS": "0.5",
    "AENV_CLUSTER__LOST_SECONDS": "12",
    "AENV_CLUSTER__GRACE_SECONDS": "2",
}
"""So that a test need not wait a minute for a node to be lost."""

_WAIT_SECONDS = 180
# Tests poll, and httpx would load its certificates anew for each call, though no URL has TLS.
_PLAIN_HTTP: dict[str, Any] = {"trust_env": False, "verify": False}


@dataclass
class Site:
    """What several clusters can share."""

    hub: Stack
    postgres: Postgres
    s3: S3Server
    numbers: Iterator[int] = field(default_factory=lambda: itertools.count(2))


@contextmanager
def open_site() -> Iterator[Site]:
    """The calling thread, and the threads and processes that it starts, are on the hub."""
    with ExitStack() as cleanup:
        hub = Stack(cleanup)
        hub.run(
            "ip link set lo up; ip link add lan address 02:00:00:00:00:01 type bridge; "
            f"ip addr add {HUB}/24 dev lan; ip link set lan up"
        )
        with entered_network(hub.fd), Postgres(HUB) as postgres, S3Server(HUB) as s3:
            yield Site(hub, postgres, s3)


class Gateway(Server):
    subcommand = "gateway"

    def _check(self, *arguments: str) -> None:
        """It has nothing to set up or tear down."""


class Node(Server):
    """`url` is its own API, which users of a cluster do not call."""

    def __init__(self, site: Site, name: str, env: Mapping[str, str], cleanup: ExitStack) -> None:
        number = next(site.numbers)
        self.name, self.address = name, f"11.1.0.{number}"
        self._hub, self._link = site.hub, f"port{number}"
        self.network = Stack(cleanup)
        site.hub.link_to(self._link, self.network, "lan")
        self.network.run(f"ip link set lo up; ip addr add {self.address}/24 dev lan")
        self.reconnect()
        self.command = "nsenter", f"--net=/proc/{os.getpid()}/fd/{self.network.fd}", AENV
        super().__init__({"AENV_LISTEN": "0.0.0.0:{port}", "AENV_CLUSTER__NODE_NAME": name, **env})
        self.url = f"http://{self.address}:{self.port}"

    def disconnect(self) -> None:
        """Its packets vanish, and neither side is told."""
        self._hub.run(f"ip link set {self._link} nomaster")

    def reconnect(self) -> None:
        self._hub.run(f"ip link set {self._link} master lan")

    def lose_power(self) -> None:
        """Its server and its sandboxes die. Its disk stays."""
        self.kill()
        self._check("teardown", "--yes")

    def _is_healthy(self) -> bool:
        with entered_network(self.network.fd):
            return super()._is_healthy()


class Cluster:
    """As a context manager it starts, and at the end leaves nothing behind."""

    def __init__(
        self, site: Site, nodes: int = 3, gateways: int = 2, env: Mapping[str, str] = QUICK
    ) -> None:
        self.site = site
        self.bucket = site.s3.make_bucket()
        self.catalog_url = site.postgres.make_database()
        self.api_key = f"e2b_{secrets.token_hex(20)}"
        self.settings = site.s3.settings(self.bucket) | {
            "AENV_API_KEY": self.api_key,
            "AENV_BACKENDS__VMM": "container",
            "AENV_CLUSTER__CATALOG_URL": self.catalog_url,
            "AENV_CLUSTER__SECRET": secrets.token_hex(32),
            "AENV_NETWORK__DETECT": "false",
            "no_proxy": "*",
            **env,
        }
        """For the nodes and gateways that are added from now on."""
        self.nodes: dict[str, Node] = {}
        self.gateways: list[Gateway] = []
        self._counts = nodes, gateways
        self._cleanup = ExitStack()

    def make_node(self, name: str, env: Mapping[str, str] | None = None) -> Node:
        """It is yet to be started."""
        self.nodes[name] = Node(self.site, name, {**self.settings, **(env or {})}, self._cleanup)
        return self.nodes[name]

    def make_gateway(self, env: Mapping[str, str] | None = None) -> Gateway:
        self.gateways.append(Gateway({**self.settings, **(env or {})}))
        return self.gateways[-1]

    @property
    def servers(self) -> list[Server]:
        return [*self.gateways, *self.nodes.values()]

    def call(self, method: str, path: str, **options: Any) -> httpx.Response:
        """With the admin's key, through a gateway that runs."""
        url = next(gateway.url for gateway in self.gateways if gateway.is_running)
        headers = {"x-api-key": self.api_key}
        return httpx.request(
            method, url + path, headers=headers, timeout=_WAIT_SECONDS, **_PLAIN_HTTP, **options
        )

    def states(self) -> dict[str, str]:
        return {node["id"]: node["status"] for node in self.call("GET", "/nodes").json()}

    def node_of(self, sandbox: Any) -> Node:
        reply = self.call("GET", f"/sandboxes/{sandbox.sandbox_id}")
        assert reply.is_success, reply.text
        return self.nodes[reply.json()["clientID"]]

    def order(self, action: str, *nodes: Node) -> None:
        for node in nodes:
            self.call("POST", f"/aenv/v1/nodes/{node.name}/{action}").raise_for_status()

    @contextmanager
    def only_on(self, node: Node) -> Iterator[None]:
        """The other nodes are cordoned meanwhile."""
        others = [other for other in self.nodes.values() if other is not node]
        self.order("cordon", *others)
        try:
            yield
        finally:
            self.order("uncordon", *others)
            self.refresh()

    def refresh(self) -> None:
        """Have each gateway read the heartbeats now."""
        for gateway in self.gateways:
            if gateway.is_running:
                headers = {"x-api-key": self.api_key}
                httpx.get(f"{gateway.url}/nodes", headers=headers, timeout=60, **_PLAIN_HTTP)

    def wait_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _WAIT_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError("the cluster did not come to the expected state")
            time.sleep(0.1)

    def start(self) -> None:
        """Whatever is not running. Returns once `base` is ready."""
        stopped = [server for server in self.servers if not server.is_running]
        for server in stopped:
            server.start(wait=False)
        for server in stopped:
            server.wait_until_healthy()
        if self.nodes and self.gateways:
            names = [server.name for server in stopped if isinstance(server, Node)]
            self.wait_until(lambda: not {"lost", "silent"} & {self.states()[n] for n in names})
            self.wait_until(self._has_base)
            self.refresh()

    def _has_base(self) -> bool:
        reply = self.call("GET", "/templates/base")
        return reply.is_success and any(b["status"] == "ready" for b in reply.json()["builds"])

    def __enter__(self) -> Self:
        try:
            for number in range(self._counts[0]):
                self.make_node(f"node-{number}", {"AENV_WORKERS": "2"} if number % 2 else None)
            for _ in range(self._counts[1]):
                self.make_gateway()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup, ThreadPoolExecutor() as threads:
            list(threads.map(Server.close, self.servers))
