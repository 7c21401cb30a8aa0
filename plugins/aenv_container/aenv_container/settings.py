"""`[plugins.container]`."""

from pydantic import BaseModel, ConfigDict, Field


class ContainerSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    idle_disk_seconds: float = Field(120, ge=0)
