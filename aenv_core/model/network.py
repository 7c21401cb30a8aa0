"""What a sandbox may reach, and who may reach it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Egress:
    """What a sandbox may reach, within the operator's rules."""

    internet: bool = True


@dataclass(frozen=True)
class Ingress:
    """How the port proxy treats requests for a sandbox."""

    is_public: bool = True
    """Otherwise a request needs the sandbox's traffic token."""
