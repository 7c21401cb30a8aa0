import os
import re
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox, Template

from tests.install.tools import Environment, run
from tests.support.harbor import PROGRAMS, PROVIDER

# An install builds a C library, the base image and CRIU.
pytestmark = pytest.mark.timeout(1800)


def episode(server, task):
    """Gives the rewards before and after the task's solution."""
    template = Template(task / "environment").from_dockerfile(str(task / "environment/Dockerfile"))
    Template.build(template.set_user("root"), task.name, **server.sdk)
    with Sandbox.create(task.name, **server.sdk) as sandbox:
        for file in (*task.glob("solution/*"), *task.glob("tests/*")):
            sandbox.files.write(f"/{file.relative_to(task)}", file.read_bytes())
        verify = "mkdir -p /logs/verifier; bash /tests/test.sh; cat /logs/verifier/reward.txt"
        before = sandbox.commands.run(verify).stdout
        sandbox.commands.run("bash /solution/solve.sh")
        return float(before), float(sandbox.commands.run(verify).stdout)


def check_that_sqlite_keeps_a_paused_sandbox(server):
    with Sandbox.create("base", **server.sdk) as sandbox:
        sandbox.files.write("note", "kept in SQLite")
        sandbox.pause()
        httpx.post(
            f"{server.url}/aenv/v1/sandboxes/{sandbox.sandbox_id}/wait",
            json={"tier": "store"},
            headers={"X-API-Key": server.api_key},
            timeout=120,
        ).raise_for_status()
        with closing(sqlite3.connect(server.home / "store.db")) as database:
            assert database.execute("SELECT count(*) FROM blobs").fetchone()[0]
        assert not (server.home / "store").exists()
        server.stop()
        for file in (server.home / "volume/files").iterdir():
            file.unlink()
        server.start()
        assert sandbox.connect().files.read("note") == "kept in SQLite"


def test_from_wheels(environment, wheels, repository):
    environment.install(*wheels.values())
    plugins = {path.name.replace("_", "-") for path in (repository / "plugins").iterdir()}
    assert environment.ours() == {"aenv-core", "aenv-sqlite-store", *plugins}
    with environment.server() as server:
        # Its episodes are forks with memory, so they need all that set-up gets.
        script = repository / "examples/run_episodes.py"
        output = run(environment.python, "-I", script, "--group=2", **server.env)
        assert re.search(r"^(\d+) of \1 episodes got the right reward$", output, re.MULTILINE)
    with environment.server(AENV_BACKENDS__SNAPSHOT_STORE="sqlite") as server:
        check_that_sqlite_keeps_a_paused_sandbox(server)


def path_without_compilers(folder):
    folder.mkdir()
    for program in (*Path("/usr/bin").iterdir(), *Path("/usr/sbin").iterdir()):
        is_compiler = re.search(r"(^|-)(cc|gcc|c89|c99|clang|make)(-[\d.]+)?$", program.name)
        if not is_compiler and not os.path.lexists(folder / program.name):
            (folder / program.name).symlink_to(program)
    assert not shutil.which("gcc", path=folder)
    return str(folder)


def compiled_c_libraries():
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "zig")
    cache = Path(os.environ.get("ZIG_GLOBAL_CACHE_DIR") or default)
    return {path: path.stat().st_mtime_ns for path in cache.glob("o/*/libc.a")}


@pytest.mark.usefixtures("wheels")  # whose build leaves a C library to reuse
def test_chosen_plugins_from_a_git_url_on_a_host_with_no_compiler(environment, repository):
    libraries = compiled_c_libraries()
    path, log = path_without_compilers(environment.folder / "path"), environment.folder / "pip.log"
    url = f"git+{repository.as_uri()}"
    chosen = [f"{url}#subdirectory=plugins/{name}" for name in ("aenv_container", "aenv_e2b_api")]
    pip = (sys.executable, "-I", "-m", "pip", "--python", environment.python)
    # As a variable, the log also reaches the runs of pip that fill the build environments.
    run(*pip, "install", "--quiet", url, *chosen, PATH=path, PIP_LOG=str(log), PIP_COMPILE="0")

    assert environment.ours() == {"aenv-core", "aenv-container", "aenv-e2b-api"}
    looked_up = set(re.findall(r"to search for versions of ([\w.-]+)", log.read_text()))
    assert {"hatchling", "pydantic"} <= looked_up
    assert not [name for name in looked_up if "aenv" in name.lower()]
    assert libraries
    assert compiled_c_libraries() == libraries, "pip's copies of zig compiled it again"

    # The base image takes a minute to build, and `test_from_wheels` builds it.
    (environment.folder / "cache").mkdir()
    run("cp", "-a", "/var/cache/aenv/images", environment.folder / "cache")
    with environment.server(PATH=path) as server:
        assert episode(server, repository / "examples/tasks/sum-orders") == (0, 1)
        assert re.search(r"apt install .*gcc", server.aenv("doctor").stdout)
        assert httpx.get(f"{server.url}/console").status_code == 404
        assert "install aenv-client" in server.aenv("ls").stderr
        assert "tasks" not in server.aenv("--help").stdout.split("Commands:")[1].split()


@pytest.mark.usefixtures("wheels")
def test_the_provider_from_a_git_url_beside_harbor(environment, repository):
    """scripts/test installs it from wheels, for the suites that run it."""
    beside, url = (
        Environment(environment.folder / "harbor", PROGRAMS / "python"),
        repository.as_uri(),
    )
    parts = [f"git+{url}#subdirectory=plugins/{name}" for name in ("aenv_client", "aenv_harbor")]
    beside.install("harbor==0.26.0", f"git+{url}", *parts)
    assert beside.ours() == {"aenv-core", "aenv-client", "aenv-harbor"}
    load = (
        f"import pkgutil as p, aenv_client.cli.compose; print(p.resolve_name({PROVIDER!r}).type())"
    )
    assert run(beside.python, "-I", "-c", load, HARBOR_TELEMETRY="off") == "aenv\n"


def test_a_client_needs_no_root_and_no_backend(environment, wheels):
    environment.install(wheels["aenv-core"], wheels["aenv-client"])
    assert environment.ours() == {"aenv-core", "aenv-client"}
    output = run(*environment.aenv, "--help", user="nobody", HOME="/nonexistent")
    assert {"exec", "start", "upload"} <= set(output.split("Commands:")[1].split())


def test_the_example_plugin_conforms_with_only_the_core(environment, wheels, repository):
    environment.install(f"{wheels['aenv-core']}[testing]", wheels["aenv-sqlite-store"])
    assert environment.ours() == {"aenv-core", "aenv-sqlite-store"}
    pytest_ = (environment.python, "-I", "-m", "pytest", "-p", "no:cacheprovider", "-v")
    output = run(*pytest_, repository / "examples/sqlite_store")
    assert "test_nodes_that_race_agree_on_one_whole_blob PASSED" in output
    suites = ("block_storage", "scheduler", "vmm")
    run(environment.python, "-I", "-c", ";".join(f"import aenv_core.testing.{s}" for s in suites))
