"""`[plugins.binpack]`."""

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat


class BinpackSettings(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    cpu_overcommit: PositiveFloat = 4
    memory_overcommit: PositiveFloat = 2
    disk_overcommit: PositiveFloat = 8
    max_strain: PositiveFloat = 0.9
    burst_margin: float = Field(0.3, ge=0, le=1)
    snapshot_bonus: float = Field(0.1, ge=0, le=1)
