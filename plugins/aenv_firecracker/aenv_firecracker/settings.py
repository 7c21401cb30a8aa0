"""`[plugins.firecracker]`."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveFloat, model_validator

from aenv_core.host.debian import MIRROR

_File = Annotated[Path, AfterValidator(Path.absolute)] | None


class FirecrackerSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    version: str = Field("1.15.1", pattern=r"^[0-9]+\.[0-9]+\.[0-9]+$")
    releases_url: str = Field(
        "https://github.com/firecracker-microvm/firecracker/releases/download",
        pattern=r"^(https?|file)://",
    )
    debian_mirror: str = Field(MIRROR, pattern=r"^(https?|file)://\S+$")
    firecracker: _File = None
    jailer: _File = None
    kernel: _File = None
    initramfs: _File = None
    kernel_arguments: str = Field("", pattern=r"^[ -~]*$", max_length=1000)
    probe_seconds: PositiveFloat = 8
    guest_timeout_seconds: PositiveFloat = 60
    idle_seconds: PositiveFloat = 10
    free_page_reporting: bool = True

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if bool(self.firecracker) != bool(self.jailer):
            raise ValueError("set both firecracker and jailer, or neither")
        if self.firecracker and "version" in self.model_fields_set:
            raise ValueError("version chooses a download, so it cannot go with firecracker")
        if self.initramfs and not self.kernel:
            raise ValueError("initramfs holds a kernel's modules, so set kernel too")
        return self
