"""Signals for the programs that tests start."""

import signal


def restore_signals():
    """A `preexec_fn`. Under `nohup` or `&` these are ignored, and `aenv` would leave them so."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
