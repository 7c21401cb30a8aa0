"""`[plugins.container]`."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field


class ContainerSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    idle_disk_seconds: float = Field(120, ge=0)
    criu: Annotated[Path, AfterValidator(Path.absolute)] | None = None
    merge_memory: bool = False
