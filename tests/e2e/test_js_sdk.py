import os
import shutil
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
SDK = CHECKOUT / ".venv-e2b-js"


def test_an_episode(server, tmp_path):
    assert (SDK / "node").exists(), "run scripts/test once: it installs the JS SDK"
    # Node looks for packages beside the script.
    script = shutil.copy(Path(__file__).with_name("js_sdk_episode.mjs"), tmp_path)
    (tmp_path / "node_modules").symlink_to(SDK / "node_modules")
    result = subprocess.run(
        [SDK / "node", script, CHECKOUT / "examples/tasks/sum-orders"],
        env=os.environ | server.env,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (0, "done\n"), result.stderr
