"""One addition to CRIU's source."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Insertion:
    file: str
    """From the source's folder `criu`."""
    before: str
    """Text that occurs once in the file."""
    code: str
