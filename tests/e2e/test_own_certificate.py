"""`tls.names`: real clients need nothing but `aenv env`, and no DNS."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cli import aenv, failure
from tests.support.client import NO_POOL
from tests.support.python_client import KINDS, opened
from tests.support.server import AENV
from tests.support.tls import TlsServer

ROOT = Path(__file__).parents[2]
SDK = ROOT / ".venv-e2b-js"


@pytest.fixture(scope="module")
def secure():
    settings = {
        "AENV_BACKENDS__VMM": "container",
        "AENV_WORKERS": "2",
        "AENV_TLS__NAMES": "localhost",
    }
    with TlsServer(NO_POOL | settings) as server:
        server.url = f"https://127.0.0.1:{server.port}"
        yield server
        assert "Traceback" not in server.log(), server.log()


@pytest.fixture
def on_its_host(secure, tmp_path):
    """No variable names the server, and none names a certificate."""
    return {
        **{name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ},
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "XDG_CONFIG_HOME": str(tmp_path / "config"),
        "AENV_CONFIG_PATH": os.devnull,
        "AENV_HOME_PATH": str(secure.home),
    }


def after_aenv_env(env, *command):
    script = 'exports=$("$0" env) && eval "$exports" && unset AENV_HOME_PATH && exec "$@"'
    words = ["sh", "-c", script, AENV, *command]
    result = subprocess.run(words, cwd=ROOT, env=env, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_python_sdk_and_a_port(on_its_host):
    after_aenv_env(on_its_host, sys.executable, "-m", "tests.e2e.own_certificate_episode")


def test_the_js_sdk(on_its_host, tmp_path):
    script = shutil.copy(ROOT / "tests/e2e/js_sdk_episode.mjs", tmp_path)
    (tmp_path / "node_modules").symlink_to(SDK / "node_modules")
    task = ROOT / "examples/tasks/sum-orders"
    assert after_aenv_env(on_its_host, SDK / "node", script, task) == "done\n"


@pytest.mark.parametrize("kind", KINDS)
def test_the_python_client_on_the_servers_host_needs_no_step(secure, kind, monkeypatch):
    monkeypatch.setenv("AENV_HOME_PATH", str(secure.home))
    with opened(kind, secure.url, secure.api_key) as client:
        assert client.sandboxes(labels={"no": "such"}) == []


def test_a_client_on_another_machine(secure, on_its_host, tmp_path):
    (file := tmp_path / "aenv.pem").write_text(secure.aenv("authority").stdout)
    elsewhere = on_its_host | {"AENV_HOME_PATH": str(tmp_path / "none")}
    env = elsewhere | {"E2B_API_URL": "", "E2B_API_KEY": ""}
    login = "auth", "--url", f"https://localhost:{secure.port}"

    aenv(*login, env=env, input=secure.api_key)
    assert "aenv auth --authority" in failure("list", env=env)
    aenv(*login, "--authority", file, env=env, input=secure.api_key)
    assert '"base"' in aenv("template", "list", env=env)
    after_aenv_env(elsewhere, "sh", "-c", 'curl -fsS "$E2B_API_URL/health"')
