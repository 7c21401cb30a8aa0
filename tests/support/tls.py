"""A server that speaks only HTTPS."""

import httpx

from tests.support.server import Server


class TlsServer(Server):
    def _is_healthy(self) -> bool:
        try:
            url = f"https://127.0.0.1:{self.port}/health"
            return httpx.get(url, verify=False, trust_env=False).is_success
        except httpx.TransportError:
            return False
