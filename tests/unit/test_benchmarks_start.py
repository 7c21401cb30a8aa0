import subprocess
import sys
from pathlib import Path


def test_without_their_library_the_benchmarks_say_what_to_run():
    # -S leaves out every installed package.
    command = [sys.executable, "-S", "-m", "benchmarks"]
    checkout = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=checkout, env={"PATH": ""}, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "pip install websockets" in line) == (1, True)
