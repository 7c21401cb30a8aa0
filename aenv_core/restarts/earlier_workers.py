"""What the last server's workers left. Each had a keeper and a ledger of its own."""

import os
from contextlib import closing
from dataclasses import replace

from aenv_core.interfaces.provider import Host
from aenv_core.model.worker import Worker
from aenv_core.restarts.handover import Handover, Restart
from aenv_core.restarts.keeper import SocketKeeper


def other_keepers(host: Host, first: int = 1) -> list[SocketKeeper]:
    """The keepers that the home has had for the workers from that number on."""
    numbers = (path.stem.partition("-")[2] for path in host.home.glob("keeper-*.socket"))
    workers = (Worker(int(number)) for number in numbers if number.isdecimal())
    return [SocketKeeper(replace(host, worker=each)) for each in workers if each.number >= first]


def free_address(host: Host) -> None:
    """Stop the other keepers that still hold the last server's listener. Blocks."""
    for keeper in other_keepers(host):
        with closing(keeper):
            kept = keeper.take_over()
        kept.close_sockets()
        if kept.ledger is not None:
            os.close(kept.ledger)
        if kept.listener:
            keeper.stop()


def add_others(restart: Restart, host: Host, count: int) -> None:
    """Add what the other workers' ledgers say, which may concern any sandbox. Blocks.

    The keepers stay as they are, for the `count` new workers to take over.
    """
    for keeper in other_keepers(host):
        with closing(keeper):
            kept = keeper.take_over()
            handover = Handover(keeper, kept)
        theirs = handover.restart
        # A keeper that no worker takes over drops its clients, whatever they have asked.
        is_dropped = keeper.number >= count and bool(kept.connections)
        restart.is_known &= theirs.is_known and not is_dropped
        restart.away_since = min(restart.away_since, theirs.away_since)
        for sandbox_id, interruption in theirs.interruptions.items():
            restart.interruptions[sandbox_id].add(interruption)
        kept.close_sockets()
        os.close(handover.ledger.descriptor)
