"""Where the compiled agent is."""

import platform
from pathlib import Path


def agent_path() -> Path:
    return Path(__file__).parent / "bin" / f"aenv-agent-{platform.machine()}"
