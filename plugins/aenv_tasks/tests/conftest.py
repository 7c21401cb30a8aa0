from pathlib import Path

import pytest


@pytest.fixture
def write_task(tmp_path):
    """Writes a minimal task. `files` adds to it, and None leaves a file out."""

    def write(files=None, name="task") -> Path:
        minimal = {
            "task.toml": "",
            "instruction.md": "Do it.\n",
            "environment/Dockerfile": "FROM debian\n",
        }
        for path, content in (minimal | (files or {})).items():
            if content is not None:
                file = tmp_path / name / path
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write
