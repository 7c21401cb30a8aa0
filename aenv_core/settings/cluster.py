"""Settings for a cluster's nodes and gateways, and for TLS."""

import re
from typing import Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    SecretStr,
    field_validator,
    model_validator,
)

from aenv_core.settings.values import File, HostName, ListenAddress, Section, split_address

NODE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,252}")
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
"""A certificate of the server's own covers these besides `tls.names`."""
_MIN_SECRET_LENGTH = 32
_MIN_MISSED_HEARTBEATS = 8


class ClusterSettings(Section):
    catalog_url: SecretStr | None = None
    secret: SecretStr | None = None
    node_name: str | None = None
    listen: ListenAddress = "0.0.0.0:8001"
    address: ListenAddress | None = None
    heartbeat_seconds: float = Field(2, ge=0.1)
    lost_seconds: PositiveFloat = 60
    grace_seconds: NonNegativeFloat = 30

    @field_validator("catalog_url")
    @classmethod
    def _postgresql(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None and not re.match("postgres(ql)?://", url.get_secret_value()):
            raise ValueError("write postgresql://USER:PASSWORD@HOST:PORT/DATABASE")
        return url

    @field_validator("secret")
    @classmethod
    def _long(cls, secret: SecretStr | None) -> SecretStr | None:
        # A secret from a file often ends in a line break on some hosts only.
        text = None if secret is None else secret.get_secret_value().strip()
        if text is not None and len(text) < _MIN_SECRET_LENGTH:
            raise ValueError(
                f"write at least {_MIN_SECRET_LENGTH} characters, as from `openssl rand -hex 32`"
            )
        return None if text is None else SecretStr(text)

    @field_validator("node_name")
    @classmethod
    def _plain(cls, name: str | None) -> str | None:
        if name is not None and not NODE_NAME.fullmatch(name):
            raise ValueError("write up to 253 letters, digits and _ . -")
        return name

    @field_validator("address")
    @classmethod
    def _reachable(cls, address: str | None) -> str | None:
        if address and (split_address(address)[0] in ("0.0.0.0", "::") or address.endswith(":0")):
            raise ValueError("write the host and the port at which gateways reach this node")
        return address

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if (self.catalog_url is None) != (self.secret is None):
            raise ValueError("set both catalog_url and secret, or neither")
        if self.lost_seconds < _MIN_MISSED_HEARTBEATS * self.heartbeat_seconds:
            raise ValueError(
                f"make lost_seconds at least {_MIN_MISSED_HEARTBEATS} times heartbeat_seconds"
            )
        return self


class TlsSettings(Section):
    names: list[HostName] = []
    """With these, the server makes a certificate of its own."""
    certificate: File | None = None
    key: File | None = None

    @property
    def is_on(self) -> bool:
        return bool(self.names or self.key)

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if self.names and (self.certificate or self.key):
            raise ValueError("set either names, or certificate and key")
        if (self.certificate is None) != (self.key is None):
            raise ValueError("set both certificate and key, or neither")
        return self
