"""A sandbox's network options: at create, in its info, and as a change."""

from typing import ClassVar

from pydantic import Field, StrictBool

from aenv_core.interfaces.platform import Sandboxes
from aenv_core.model.network import Egress, Ingress
from aenv_core.model.sandbox import Sandbox
from aenv_e2b_api.exchange import Exchange
from aenv_e2b_api.schema import Message, NoOps


class Network(Message):
    unsupported: ClassVar[NoOps] = {
        "allowOut": [[]],
        "denyOut": [[]],
        "rules": [{}],
        "dnsServers": [[]],
        "egressProxy": [],
        "allowPublicTraffic": [True],
        "exposeLocalhostPorts": [True],
        "maskRequestHost": [""],
        "httpsPorts": [[]],
    }

    def egress(self, *, internet: bool) -> Egress:
        return Egress(internet)

    def ingress(self) -> Ingress:
        return Ingress()


class NetworkUpdate(Network):
    allow_internet_access: StrictBool = Field(True, alias="allow_internet_access")


def network_view(sandbox: Sandbox) -> dict[str, object]:
    return {"allowPublicTraffic": sandbox.ingress.is_public}


async def update_network(
    sandboxes: Sandboxes, max_body: int, exchange: Exchange, owner: str, sandbox_id: str
) -> None:
    body = NetworkUpdate.parse(await exchange.body(max_body))
    await sandboxes.set_egress(owner, sandbox_id, body.egress(internet=body.allow_internet_access))
    await exchange.reply_empty()
