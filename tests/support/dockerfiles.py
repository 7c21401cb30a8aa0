"""Builds a Dockerfile on a server and with buildah, and describes what each made."""

import hashlib
import io
import json
import os
import subprocess
import tarfile
import uuid
from dataclasses import dataclass

import httpx
from e2b import Sandbox

from aenv_core.host.dockerfiles import scan_context
from tests.support import oci
from tests.support.envd import wait_until

ACCOUNTS = (
    oci.file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n"),
    oci.file("etc/group", "root:x:0:\napp:x:1001:\nextra:x:2000:app\n"),
)
# What either builder puts there for its own guests, and aenv's account `user`.
_NOT_COMPARED = ("dev", "proc", "sys", "run", "etc", "usr", "home")
_OF_THE_SESSION = ("HOME", "USER", "LOGNAME", "PWD", "SHLVL", "_")


@dataclass
class Result:
    template: str
    status: dict

    @property
    def log(self):
        return "\n".join(entry["message"] for entry in self.status["logEntries"])

    @property
    def failure(self):
        return self.status.get("reason", {}).get("message")

    @property
    def steps_run(self):
        """The lines of the steps that did not come from the cache, FROM aside."""
        steps = [step for step in self.log.split("\n[")[1:] if ": FROM " not in step]
        fresh = (step for step in steps if step.split("\n")[1:2] != ["Using the cache"])
        return [int(step.split()[2].rstrip(":")) for step in fresh]


class Builds:
    def __init__(self, server):
        self.server = server
        self.http = httpx.Client(
            base_url=server.url, headers={"x-api-key": server.api_key}, timeout=120
        )

    def request(self, dockerfile, context=None, **fields):
        name = f"t-{uuid.uuid4().hex}"
        build = self.http.post("/v3/templates", json={"name": name}).json()
        if context and (files := scan_context(context, dockerfile)):
            fields["filesHash"] = files.digest
            place = self.http.get(f"/templates/{name}/files/{files.digest}").json()
            if not place["present"]:
                files.write_tar(tar := io.BytesIO())
                self.http.put(place["url"], content=tar.getvalue()).raise_for_status()
        path = f"/templates/{build['templateID']}/builds/{build['buildID']}"
        body = json.dumps({"dockerfile": dockerfile, **fields})
        return name, path, self.http.post(f"/aenv/v1{path}", content=body)

    def finish(self, name, path, reply):
        assert reply.status_code == 202, reply.text

        def status():
            return self.http.get(f"{path}/status").json()

        wait_until(lambda: status()["status"] != "building", 240)
        return Result(name, status())

    def attempt(self, *arguments, **fields):
        return self.finish(*self.request(*arguments, **fields))

    def build(self, *arguments, **fields):
        result = self.attempt(*arguments, **fields)
        assert not result.failure, result.log
        return result

    def sandbox(self, result):
        return Sandbox.create(result.template, **self.server.sdk)

    def add_image(self, layout):
        name = f"localhost/{layout.name}"
        imported = self.server.aenv("image", "import", str(layout), "--name", name)
        assert imported.returncode == 0, imported.stderr
        return name

    def describe(self, result):
        with self.sandbox(result) as sandbox:
            compared = f"$(ls -A | grep -vxE '{'|'.join(_NOT_COMPARED)}')"
            sandbox.commands.run(f"cd /; IFS='\n'; tar -cf /dev/shm/all {compared}", user="root")
            tar = sandbox.files.read("/dev/shm/all", format="bytes", user="root")
            user, workdir, *env = sandbox.commands.run("id -u; pwd; env").stdout.splitlines()
        return {"tree": _tree(tar), "user": user, "workdir": workdir, "env": _own(env)}


def write_image(folder, *entries, **config):
    image = oci.Image(
        [oci.busybox_layer(), oci.layer(*ACCOUNTS, *entries)], {"Env": ["PATH=/bin"], **config}
    )
    return oci.write_layout(folder / f"i-{uuid.uuid4().hex}", {None: image.manifest()})


class Buildah:
    """With storage of its own, and images from folders only."""

    def __init__(self, folder):
        self._folder = folder
        (folder / "registries.conf").write_text("")

    def _run(self, *arguments):
        storage = ["--root", self._folder / "root", "--runroot", self._folder / "run"]
        storage += [
            "--storage-driver",
            "vfs",
            "--registries-conf",
            self._folder / "registries.conf",
        ]
        env = {"PATH": os.environ["PATH"], "HOME": self._folder, "TMPDIR": self._folder}
        done = subprocess.run(
            ["buildah", *storage, *arguments], env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def add_image(self, layout):
        self._run("tag", self._run("pull", "--quiet", f"oci:{layout}"), f"localhost/{layout.name}")

    def describe(self, dockerfile, context, *options):
        name = f"localhost/t-{uuid.uuid4().hex}"
        (self._folder / "Dockerfile").write_text(dockerfile)
        how = ["--isolation", "chroot", "--format", "docker", "--pull-never"]
        self._run("build", *how, "-f", self._folder / "Dockerfile", "-t", name, *options, context)
        config = json.loads(self._run("inspect", "--type", "image", name))["Docker"]["config"]
        root = self._run("mount", self._run("from", "--pull-never", name))
        skipped = [f"--exclude=./{name}" for name in _NOT_COMPARED]
        tar = subprocess.check_output(["tar", "-c", "--anchored", *skipped, "-C", root, "."])
        user = config["User"].partition(":")[0]
        return {
            "tree": _tree(tar),
            "user": {"": "0", "root": "0", "app": "1000"}.get(user, user),
            "workdir": os.path.normpath(config["WorkingDir"] or "/"),
            "env": _own(config["Env"]),
        }


def _own(variables):
    """Less a shell's and a sandbox's, and those that point at the host's certificates."""
    pairs = (variable.split("=", 1) for variable in variables)
    return {
        name: value
        for name, value in pairs
        if name not in _OF_THE_SESSION
        and not name.startswith(("E2B_", "AENV_"))
        and not value.startswith("/etc/aenv/")
    }


def _tree(tar):
    tree, groups = {}, {}
    with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
        for member in archive:
            name = os.path.normpath(member.name)
            if member.islnk():
                first = os.path.normpath(member.linkname)
                groups[first].append(name)
                tree[name] = tree[first]
                continue
            groups[name] = [name]
            content = archive.extractfile(member).read() if member.isreg() else member.linkname
            shown = content if len(content) < 300 else hashlib.sha256(content).hexdigest()
            tree[name] = (member.type, f"{member.mode:o} {member.uid}:{member.gid}", shown)
    tree.pop(".", None)
    return tree | {"hard links": sorted(sorted(names) for names in groups.values() if names[1:])}
