"""`[plugins.overlaybd]`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class OverlaybdSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    devices: Literal["auto", "ublk", "fuse"] = "auto"
    cache_mb: int = Field(20480, ge=1)
    min_free_disk_mb: int = Field(4096, ge=0)
    read_timeout_seconds: float = Field(20, gt=0)
    restart_timeout_seconds: float = Field(120, gt=0)
    record_seconds: float = Field(10, ge=0)
    prefetch_mb: int = Field(256, ge=0)
    idle_seconds: float = Field(60, ge=0)
