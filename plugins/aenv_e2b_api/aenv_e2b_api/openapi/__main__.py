"""`python -m aenv_e2b_api.openapi` writes `openapi.json` anew."""

import json
from pathlib import Path

from aenv_e2b_api.openapi.document import document

_WIDTH = 140


def _laid_out(value: object, indent: str = "") -> str:
    """What fits on a line stays on one, which makes the file a third as long."""
    flat, inner = json.dumps(value), f"{indent}  "
    if len(indent + flat) <= _WIDTH or not isinstance(value, dict | list):
        return flat
    if isinstance(value, dict):
        lines = [
            f"{inner}{json.dumps(key)}: {_laid_out(part, inner)}" for key, part in value.items()
        ]
    else:
        lines = [inner + _laid_out(part, inner) for part in value]
    return f"{flat[0]}\n" + ",\n".join(lines) + f"\n{indent}{flat[-1]}"


Path(__file__).parents[1].joinpath("openapi.json").write_text(f"{_laid_out(document())}\n")
