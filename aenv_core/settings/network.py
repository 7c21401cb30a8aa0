"""Settings for the sandboxes' network."""

from aenv_core.settings.section import Section


class NetworkSettings(Section):
    pass
