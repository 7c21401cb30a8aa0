"""The scheduler as the core opens it."""

from contextlib import nullcontext

from aenv_core.interfaces.provider import Host, Provider
from aenv_core.interfaces.scheduler import Scheduler
from aenv_scheduler_binpack.scheduler import BinpackScheduler
from aenv_scheduler_binpack.settings import BinpackSettings

PROVIDER: Provider[BinpackSettings, Host, Scheduler] = Provider(
    api_version=1,
    settings=BinpackSettings,
    open=lambda settings, host: nullcontext(BinpackScheduler(settings)),
)
