"""Settings for fetching images."""

from aenv_core.settings.section import Section


class ImageSettings(Section):
    pass
