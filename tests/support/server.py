"""A real `aenv serve` process on a temporary home, for tests and benchmarks. Needs root."""

import http.client
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self

AENV = Path(sys.executable).with_name("aenv")

# A first start may have to build the base image.
_START_SECONDS = 900
_STOP_SECONDS = 30
_COMMAND_SECONDS = 900
# `aenv setup` only fills the cache, which homes share. These settings decide what it puts there.
_SETUP_INPUTS = ("AENV_BACKENDS__", "AENV_CACHE_", "AENV_CONFIG_", "AENV_PLUGINS__", "PYTHONPATH")
_setups_done: set[tuple[object, ...]] = set()


class Server:
    """One server process. As a context manager, it starts and at the end leaves nothing behind.

    `env` is added to the server's environment. In its values, `{port}` stands for the port.
    """

    command: tuple[str | Path, ...] = (AENV,)
    subcommand = "serve"

    def __init__(self, env: Mapping[str, str] | None = None) -> None:
        # Not /tmp, which is often in memory. The resolved path is what the server reports.
        self._folder = Path(tempfile.mkdtemp(prefix="aenv-test-", dir="/var/tmp")).resolve()
        self._log_path = self._folder / "server.log"
        self._log_path.touch()
        self._process: subprocess.Popen[bytes] | None = None
        # Bound but not listening: the server can share the port, and nobody else is given it.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port: int = self._reservation.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.settings = {
            "AENV_CONFIG_PATH": os.devnull,
            "AENV_HOME_PATH": str(self._folder / "home"),
            "AENV_LISTEN": f"127.0.0.1:{self.port}",
            **{name: text.replace("{port}", str(self.port)) for name, text in (env or {}).items()},
        }
        """The server's variables. A change takes effect at the next start."""
        self.home = Path(self.settings["AENV_HOME_PATH"])

    @property
    def api_key(self) -> str:
        given = self.settings.get("AENV_API_KEY")
        return given or (self.home / "secrets/api-key").read_text().strip()

    @property
    def env(self) -> dict[str, str]:
        """The variables that point a client at this server."""
        urls = dict.fromkeys(["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"], self.url)
        return {**urls, "E2B_API_KEY": self.api_key}

    @property
    def sdk(self) -> dict[str, str]:
        """The keyword arguments that point the E2B SDK at this server."""
        return {"api_url": self.url, "sandbox_url": self.url, "api_key": self.api_key}

    @property
    def pid(self) -> int:
        assert self._process, "the server is not running"
        return self._process.pid

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def log(self) -> str:
        """What the server has logged, in all of its starts."""
        return self._log_path.read_text(errors="replace")

    def aenv(
        self, *arguments: str, env: Mapping[str, str] | None = None
    ) -> subprocess.CompletedProcess[str]:
        """Run an `aenv` command on this server's home."""
        return subprocess.run(
            [*self.command, *arguments],
            env={**self._environment(), **(env or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_COMMAND_SECONDS,
            check=False,
        )

    def start(self, *, wait: bool = True) -> None:
        assert not self._process, "the server is running already"
        with self._log_path.open("ab") as log:
            self._process = subprocess.Popen(
                [*self.command, self.subcommand],
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        if wait:
            self.wait_until_healthy()

    def wait_until_healthy(self) -> None:
        assert self._process, "the server is not running"
        began = time.monotonic()
        deadline = began + _START_SECONDS
        while not self._is_healthy():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"aenv {self.subcommand} did not start:\n{self.log()}")
            time.sleep(min(max((time.monotonic() - began) / 20, 0.02), 1))

    def stop(self) -> int | None:
        """Send SIGTERM, and give the exit status. Sandboxes keep running."""
        return self._end(signal.SIGTERM)

    def kill(self) -> None:
        self._end(signal.SIGKILL)

    def close(self) -> None:
        try:
            self.stop()
        finally:
            self._reservation.close()
            # If this fails the folder stays, since something may still be mounted in it.
            self._check("teardown", "--yes")
            shutil.rmtree(self._folder)

    def __enter__(self) -> Self:
        try:
            self._set_up_once()
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _set_up_once(self) -> None:
        inputs = [each for each in self.settings.items() if each[0].startswith(_SETUP_INPUTS)]
        setup = (self.command[-1], self.subcommand, *sorted(inputs))
        if setup not in _setups_done:
            self._check("setup")
            _setups_done.add(setup)

    def _environment(self) -> dict[str, str]:
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("E2B_") and name != "AENV_API_KEY"
        }
        return inherited | self.settings

    def _check(self, *arguments: str) -> None:
        result = self.aenv(*arguments)
        if result.returncode:
            raise RuntimeError(f"aenv {arguments[0]} failed:\n{result.stdout}{result.stderr}")

    def _is_healthy(self) -> bool:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=5)
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False
        finally:
            connection.close()

    def _end(self, number: signal.Signals) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        process.send_signal(number)
        try:
            return process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            raise RuntimeError(
                f"aenv {self.subcommand} ignored {number.name}:\n{self.log()}"
            ) from None
