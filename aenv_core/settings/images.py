"""Settings for fetching images."""

from pydantic import Field

from aenv_core.settings.section import Section


class ImageSettings(Section):
    debian_mirror: str | None = Field(None, pattern=r"^https?://[^\s@]+$")
