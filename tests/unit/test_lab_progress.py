"""What a lab runs after a freeze."""

import os
import subprocess
import sys
from pathlib import Path

from tests.lab.vm import progress

TESTS = """
import os
def test_a(): pass
def test_a_longer():
    if "FREEZE" in os.environ: os._exit(9)
def test_b(): assert "FAIL" not in os.environ
def test_c(): pass
"""


def run_lab(folder, **variables):
    """Returns pytest's status, and the names of the tests that it recorded."""
    (folder / "test_it.py").write_text(TESTS)
    (record := folder / "record").write_text("")
    environment = {progress.RECORD: str(record), "PYTHONPATH": os.path.dirname(progress.__file__)}
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "progress"]
    result = subprocess.run(command, cwd=folder, env=environment | variables, capture_output=True)
    return result.returncode, [line.split("::")[1] for line in record.read_text().splitlines()]


def test_only_what_has_not_passed_runs_again(tmp_path):
    assert run_lab(tmp_path, FREEZE="1") == (9, ["test_a"])
    passed = {progress.PASSED: (tmp_path / "record").read_text()}
    assert run_lab(tmp_path, **passed) == (0, ["test_a_longer", "test_b", "test_c"])


def test_a_failure_ends_the_run_and_is_not_recorded(tmp_path):
    assert run_lab(tmp_path, FAIL="1") == (1, ["test_a", "test_a_longer"])


def test_the_lab_starts_without_pytest():
    code = "import sys; sys.modules['pytest'] = None; import tests.lab.vm.__main__"
    checkout = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", code], cwd=checkout, capture_output=True)
    assert (result.returncode in (0, 77), result.stderr) == (True, b"")
