"""Containers under runc, made as Docker makes them, and plugged into the tests' hub."""

import json
import os
import re
import secrets
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

from aenv_core.host.namespaces import entered_network, open_current_network
from tests.install.tools import run
from tests.support.cluster import HUB
from tests.support.network import Stack

HOST_NETWORK = open_current_network()
"""Where package mirrors are reachable. Opened before any fixture enters the hub."""
IS_CGROUP_V2 = Path("/sys/fs/cgroup/cgroup.controllers").exists()

_WAIT_SECONDS = 900
_SLIRP_RESOLVER = "10.0.2.3"
_DEVICES = {"/dev/loop-control": 237, "/dev/fuse": 229, "/dev/net/tun": 200}


def wait_until(condition):
    deadline = time.monotonic() + _WAIT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the expected state did not come"
        time.sleep(0.5)


def mount(kind, destination, *options, source=None):
    return {"type": kind, "destination": destination, "source": source or kind, "options": options}


def bind(source, destination, *options):
    return mount("bind", destination, "rbind", "rprivate", *options, source=str(source))


def _own_capabilities():
    held = re.search(r"CapBnd:\s+(\w+)", Path("/proc/self/status").read_text())[1]
    return run("capsh", f"--decode={held}").partition("=")[2].upper().strip().split(",")


class Container:
    """Each start has new namespaces, a new address and a new cgroup. Its files stay."""

    def __init__(self, site, root, folder, arguments, env, *, mounts=(), **traits):
        self._site, self._root, self._folder = site, root, folder
        self._arguments, self._env, self._mounts = arguments, env, mounts
        self._is_privileged = traits.pop("privileged", True)
        self._user = traits.pop("user", 0)
        self._is_read_only = traits.pop("read_only", False)
        self._has_internet = traits.pop("internet", False)
        assert not traits
        self._runc = "runc", "--root", folder / "runc"
        self._running = ExitStack()
        self._process = None
        (folder / "log").touch()

    def log(self):
        return (self._folder / "log").read_text(errors="replace")

    @property
    def url(self):
        return f"http://{self.address}:8000"

    def spec(self, network):
        access = "rw" if self._is_privileged else "ro"
        capabilities = _own_capabilities() if self._is_privileged else []
        namespaces = ["pid", "mount", "ipc", "uts", *(["cgroup"] if IS_CGROUP_V2 else [])]
        # No loop device is among them, as if all had been added since the start.
        devices = _DEVICES if self._is_privileged else {}
        return {
            "ociVersion": "1.0.2",
            "hostname": self._name,
            "root": {"path": str(self._root), "readonly": self._is_read_only},
            "process": {
                "args": self._arguments,
                "env": [f"{name}={value}" for name, value in self._env.items()],
                "cwd": "/",
                "user": {"uid": self._user, "gid": self._user},
                "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
            },
            "mounts": [
                mount("proc", "/proc", "nosuid", "noexec", "nodev"),
                mount("tmpfs", "/dev", "nosuid", "mode=755", "size=65536k"),
                mount("devpts", "/dev/pts", "newinstance", "ptmxmode=0666", "mode=0620", "gid=5"),
                mount("tmpfs", "/dev/shm", "nosuid", "nodev", "mode=1777", "size=65536k"),
                mount("sysfs", "/sys", "nosuid", "noexec", "nodev", access),
                mount("cgroup", "/sys/fs/cgroup", "nosuid", "noexec", "nodev", access),
                bind(self._folder / "hosts", "/etc/hosts"),
                bind(self._folder / "resolv.conf", "/etc/resolv.conf"),
                *self._mounts,
            ],
            "linux": {
                "cgroupsPath": f"/{self._name}",
                "namespaces": [
                    *({"type": kind} for kind in namespaces),
                    {"type": "network", "path": network},
                ],
                "devices": [
                    {"path": path, "type": "c", "major": 10, "minor": minor, "fileMode": 0o600}
                    for path, minor in devices.items()
                ],
                "resources": {"devices": [{"allow": self._is_privileged, "access": "rwm"}]},
                "readonlyPaths": [] if self._is_privileged else ["/proc/sys"],
            },
        }

    def _connect(self):
        """Gives the path of a new network namespace."""
        number, network = next(self._site.numbers), Stack(self._running)
        self.address, path = f"11.1.0.{number}", f"/proc/{os.getpid()}/fd/{network.fd}"
        self._site.hub.link_to(f"port{number}", network, "eth0")
        self._site.hub.run(f"ip link set port{number} master lan")
        network.run(f"ip link set lo up; ip addr add {self.address}/24 dev eth0")
        resolver = _SLIRP_RESOLVER if self._has_internet else "127.0.0.11"
        (self._folder / "resolv.conf").write_text(f"nameserver {resolver}\n")
        (self._folder / "hosts").write_text(f"127.0.0.1 localhost\n{HUB} postgres s3\n")
        if not self._has_internet:
            network.run(f"ip route add default via {HUB}")
            return path
        # In user space, so that the host needs no link or firewall rule.
        slirp = "slirp4netns", "--configure", "--disable-host-loopback", "--netns-type=path"
        with entered_network(HOST_NETWORK):
            process = subprocess.Popen([*slirp, path, "tap0"], stdout=subprocess.DEVNULL)
        self._running.enter_context(process)
        self._running.callback(process.kill)
        wait_until(lambda: network.run("ip route show default") or process.poll() is not None)
        return path

    def start(self):
        self._name = f"aenv-test-{secrets.token_hex(4)}"
        (self._folder / "config.json").write_text(json.dumps(self.spec(self._connect())))
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [*self._runc, "run", "--bundle", self._folder, self._name],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def execute(self, *command):
        return subprocess.run(
            [*self._runc, "exec", self._name, *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def wait_for(self, *command):
        """Until the command succeeds in it."""

        def succeeds():
            assert self._process.poll() is None, self.log()
            return self.execute(*command).returncode == 0

        wait_until(succeeds)

    def wait(self):
        """Gives its exit status."""
        status = self._process.wait(_WAIT_SECONDS)
        self.kill()
        return status

    def stop(self):
        run(*self._runc, "kill", self._name, "TERM")
        return self.wait()

    def kill(self):
        """Also clears it away. Safe to repeat."""
        with self._running:
            process, self._process = self._process, None
            if process:
                subprocess.run([*self._runc, "delete", "--force", self._name])
                process.wait()


class BootedHost(Container):
    """Debian with systemd as PID 1, which is kept from changing the shared kernel."""

    _MASKED = ("systemd-sysctl", "systemd-modules-load", "systemd-binfmt", "systemd-pstore")
    _DROPPED = ("CAP_SYS_BOOT", "CAP_SYS_MODULE", "CAP_SYS_TIME")

    def __init__(self, site, debian, folder, mounts):
        self.root = folder / "root"
        run("cp", "--archive", "--reflink=auto", debian, self.root)
        for name in (*(f"{name}.service" for name in self._MASKED), "timers.target"):
            (self.root / "etc/systemd/system" / name).symlink_to(os.devnull)
        env = {"container": "oci", "PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root"}
        mounts = [mount("tmpfs", "/run", "mode=755"), *mounts]
        systemd = ["/lib/systemd/systemd"]
        super().__init__(site, self.root, folder, systemd, env, mounts=mounts, internet=True)

    def spec(self, network):
        spec = super().spec(network)
        kept = [name for name in _own_capabilities() if name not in self._DROPPED]
        spec["process"]["capabilities"] = dict.fromkeys(spec["process"]["capabilities"], kept)
        spec["linux"]["readonlyPaths"] = ["/proc/sys/fs", "/proc/sys/kernel/core_pattern"]
        if not IS_CGROUP_V2:
            spec["linux"]["namespaces"].append({"type": "cgroup"})
        # A user namespace may mount these only if some mount shows all of them.
        spec["mounts"] += [mount("proc", "/run/whole/proc"), mount("sysfs", "/run/whole/sys")]
        return spec

    def shell(self, script):
        result = self.execute("bash", "-ec", script)
        assert result.returncode == 0, result.stdout
        return result.stdout.strip()
