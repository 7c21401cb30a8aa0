"""Every setting of the core, with its default. docs/settings.md describes them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from aenv_core.settings.cluster import ClusterSettings, TlsSettings
from aenv_core.settings.file import DEFAULT_HOME
from aenv_core.settings.images import ImageSettings
from aenv_core.settings.network import NetworkSettings
from aenv_core.settings.operations import HistorySettings, WebhookSettings
from aenv_core.settings.packages import PackageSettings
from aenv_core.settings.values import ApiKey, Domain, Folder, ListenAddress, Section, domain_host
from aenv_core.settings.workloads import (
    PauseSettings,
    PoolSettings,
    SandboxSettings,
    SnapshotSettings,
    TemplateSettings,
)

MAX_WORKERS = 64


class BackendSettings(Section):
    vmm: str = "auto"
    block_storage: str = "local"
    snapshot_store: str = "filesystem"
    scheduler: str = "spread"
    frontends: list[str] = ["e2b", "console?"]
    """A name that ends in `?` is left out if no such plugin is installed."""
    observers: list[str] = []


class Settings(Section):
    home_path: Folder = DEFAULT_HOME
    cache_path: Folder = Path("/var/cache/aenv")
    listen: ListenAddress = "127.0.0.1:8000"
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)] | None = None
    restart_seconds: NonNegativeFloat = 60
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"
    metrics_need_key: bool = False
    api_key: ApiKey | None = None
    sandbox_proxy_domains: list[Domain] = []
    tls: TlsSettings = TlsSettings()
    cluster: ClusterSettings = ClusterSettings()
    backends: BackendSettings = BackendSettings()
    sandboxes: SandboxSettings = SandboxSettings()
    pool: PoolSettings = PoolSettings()
    pause: PauseSettings = PauseSettings()
    snapshots: SnapshotSettings = SnapshotSettings()
    templates: TemplateSettings = TemplateSettings()
    history: HistorySettings = HistorySettings()
    webhook: WebhookSettings = WebhookSettings()
    network: NetworkSettings = NetworkSettings()
    packages: PackageSettings = PackageSettings()
    images: ImageSettings = ImageSettings()
    plugins: dict[str, dict[str, Any]] = {}
    """The `[plugins.NAME]` tables, unchecked. Each plugin's own class validates its table."""

    @model_validator(mode="after")
    def _wildcards_can_be_certified(self) -> Self:
        for domain in self.sandbox_proxy_domains if self.tls.names else ():
            if "@" not in domain and "." not in (host := domain_host(domain)):
                raise ValueError(
                    f"clients accept no certificate for *.{host}: "
                    f"in sandbox_proxy_domains, write a name with a dot, such as aenv.{domain}"
                )
        return self

    @model_validator(mode="after")
    def _drains_into_a_cluster(self) -> Self:
        if self.sandboxes.on_stop == "drain" and not self.cluster.catalog_url:
            raise ValueError('sandboxes.on_stop = "drain" needs a cluster: use "save"')
        return self
