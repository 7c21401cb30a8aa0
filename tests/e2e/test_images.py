"""Images, as a sandbox sees them."""

import json
import os
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest
from e2b import BuildException, CommandExitException, Sandbox, SandboxException, Template

from tests.support import oci
from tests.support.oci import busybox_layer, file, folder, hard_link, layer, opaque, whiteout
from tests.support.registry import PASSWORD, USERNAME, Registry, processes_naming

ACCOUNTS = (
    file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n"),
    file("etc/group", "root:x:0:\napp:x:1000:\nextra:x:2000:app\n"),
)


@pytest.fixture
def build(server, tmp_path):
    """Imports an image beside the running server, and gives the name of a template of it."""

    def build(*layers, steps=lambda template: template, **config):
        name = f"t-{uuid.uuid4().hex}"
        layout = oci.write_layout(tmp_path / name, {None: oci.Image(layers, config).manifest()})
        imported = server.aenv("image", "import", str(layout), "--name", f"localhost/{name}")
        assert imported.returncode == 0, imported.stderr
        Template.build(steps(Template().from_image(f"localhost/{name}")), name)
        return name

    return build


def lines(sandbox, command, **options):
    return sandbox.commands.run(command, **options).stdout.splitlines()


def test_owners_setuid_and_capabilities_work_in_the_guest(build, tmp_path):
    # Busybox drops a setuid bit's rights by itself, so this needs a program of its own.
    source = """
        #include <stdio.h>
        #include <sys/socket.h>
        #include <netinet/in.h>
        #include <unistd.h>
        int main(void) { printf("%d %d\\n", geteuid(), socket(AF_INET, SOCK_RAW, 1) >= 0); }
    """
    compile_it = ["gcc", "-static", "-xc", "-", "-o", tmp_path / "rights"]
    subprocess.run(compile_it, input=source, text=True, check=True)
    program = (tmp_path / "rights").read_bytes()
    capability = {"security.capability": oci.NET_RAW_CAPABILITY}
    template = build(
        busybox_layer(*ACCOUNTS),
        layer(
            folder("home/app", 0o700, uid=1000, gid=1000),
            file("bin/plain", program, mode=0o755),
            file("bin/setuid", program, mode=0o4755),
            file("bin/capable", program, mode=0o755, xattrs=capability),
        ),
    )
    with Sandbox.create(template) as sandbox:
        assert lines(sandbox, "stat -c '%u:%g %a' / /home/app /bin/setuid") == [
            "0:0 755",
            "1000:1000 700",
            "0:0 4755",
        ]
        assert lines(sandbox, "plain; setuid; capable", user="app") == ["1000 0", "0 1", "1000 1"]
        with pytest.raises(CommandExitException, match="Permission denied"):
            sandbox.commands.run("ls /home/app", user="user")


def test_whiteouts_and_hard_links(build):
    template = build(
        busybox_layer(
            *(file(f"d/{name}", "old") for name in ("deleted", "opaque/old", "replaced")),
            *(file("d/first", "shared"), hard_link("d/second", "d/first")),
            hard_link("d/third", "d/first"),
        ),
        layer(
            *(whiteout("d/deleted"), whiteout("d/third"), hard_link("d/replaced", "d/first")),
            *(opaque("d/opaque"), file("d/opaque/new")),
        ),
    )
    with Sandbox.create(template) as sandbox:
        found = lines(sandbox, "cd /d; find * .wh* -type f 2>/dev/null | sort")
        assert found == ["first", "opaque/new", "replaced", "second"]
        assert lines(sandbox, "find / -xdev -name '.wh.*' -o -name lost+found") == []
        [identity] = set(lines(sandbox, "cd /d; stat -c '%h %i' first second replaced"))
        assert identity.startswith("3 ")
        sandbox.files.remove("/d/first")
        assert sandbox.files.read("/d/second") == sandbox.files.read("/d/replaced") == "shared"


def test_the_images_env_user_and_workdir_reach_builds_and_commands(build):
    template = build(
        busybox_layer(*ACCOUNTS, folder("home/app", uid=1000, gid=1000)),
        Env=["PATH=/opt/bin:/bin", "A=image", "B=image", "C=image", "ODD=a b='$c'"],
        User="app",
        WorkingDir="/srv/made",
        steps=lambda template: template.run_cmd('echo "$(id -un) $PWD $A" > /tmp/built'),
    )
    with Sandbox.create(template, envs={"B": "create", "C": "create"}) as sandbox:
        script = 'cat /tmp/built; id -Gn; pwd; echo "$PATH $A $B $C $ODD"'
        assert lines(sandbox, script, envs={"C": "command"}) == [
            "app /srv/made image",
            "app extra",
            "/srv/made",
            "/opt/bin:/bin image create command a b='$c'",
        ]


def test_the_images_user_may_be_numbers_with_no_account(build):
    with Sandbox.create(build(busybox_layer(), User="1234:5678")) as sandbox:
        assert lines(sandbox, "id -u; id -g") == ["1234", "5678"]


def test_an_image_without_bash_or_glibc_builds_and_runs(build):
    template = build(busybox_layer(), steps=lambda it: it.set_workdir("/app").run_cmd("echo 1 > a"))
    with Sandbox.create(template) as sandbox:
        sandbox.files.write("/app/deep/b", "2\n")
        assert lines(sandbox, "cat a deep/b") == ["1", "2"]


def test_scratch_builds_and_has_files_but_no_commands(server, tmp_path):
    name = f"t-{uuid.uuid4().hex}"
    (tmp_path / "copied").write_text("1")
    Template.build(Template(tmp_path).from_image("scratch").copy("copied", "/app/"), name)
    with Sandbox.create(name) as sandbox:
        sandbox.files.write("/app/deep/written", "2")
        assert sandbox.files.read("/app/copied") + sandbox.files.read("/app/deep/written") == "12"
        with pytest.raises(SandboxException, match=r"/bin/(ba)?sh"):
            sandbox.commands.run("true")


@pytest.mark.parametrize("hosts", ["", "10.1.2.3 own.example"], ids=["empty", "custom"])
def test_localhost_resolves_whatever_the_images_hosts_file(build, hosts):
    getent = shutil.which("getent")
    libraries = [word for word in subprocess.getoutput(f"ldd {getent}").split() if word[0] == "/"]
    glibc = [file(path, Path(path).read_bytes(), mode=0o755) for path in (getent, *libraries)]
    template = build(busybox_layer(*glibc, file("etc/hosts", hosts)))
    with Sandbox.create(template, allow_internet_access=False) as sandbox:
        [found] = lines(sandbox, "getent -s files hosts localhost")
        assert found.split()[0] in ("127.0.0.1", "::1")
        if hosts:
            [found] = lines(sandbox, "getent -s files hosts own.example")
            assert found.split() == hosts.split()


def test_the_base_installs_packages_with_plain_pip(sandbox):
    script = """
        set -e
        mkdir -p made/made-1.dist-info && cd made && echo 'print("made")' > made.py
        printf 'Metadata-Version: 2.1\\nName: made\\nVersion: 1\\n' > made-1.dist-info/METADATA
        printf 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n' > made-1.dist-info/WHEEL
        touch made-1.dist-info/RECORD
        python -m zipfile -c ../made-1-py3-none-any.whl * && cd /
        pip install --quiet --no-index ~/made-1-py3-none-any.whl
        python -c 'import made'
        sudo id -un
    """
    result = sandbox.commands.run(script)
    assert (result.stdout.split(), result.stderr) == (["made", "root"], "")


@pytest.fixture
def registry():
    with Registry("token") as registry:
        yield registry


@pytest.fixture
def puller(make_server, registry):
    return make_server(
        env={
            "AENV_IMAGES__PLAIN_HTTP": json.dumps(registry.plain_http),
            "AENV_IMAGES__DOCKER_CONFIG": os.devnull,
            "AENV_IMAGES__ATTEMPTS": "2",
        }
    )


def client_of(server):
    return {"api_url": server.url, "sandbox_url": server.url, "api_key": server.api_key}


def test_a_private_image_needs_its_login_even_when_cached(puller, registry):
    image = registry.push("private/app:1", oci.Image([busybox_layer(file("secret", "s"))]))
    log = []
    template = Template().from_image(image, username=USERNAME, password=PASSWORD)
    Template.build(template, "app", on_build_logs=log.append, **client_of(puller))
    assert any("Downloaded layer" in entry.message for entry in log)
    with Sandbox.create("app", **client_of(puller)) as sandbox:
        assert lines(sandbox, "cat /secret") == ["s"]
    with pytest.raises(BuildException, match="it needs a login"):
        Template.build(Template().from_image(image), "thief", **client_of(puller))
    assert PASSWORD not in puller.log()


def test_a_corrupt_layer_fails_the_build_and_leaves_only_the_good_one(puller, registry):
    def holdings():
        mounts = Path("/proc/mounts").read_text().splitlines()
        return {
            *processes_naming(puller.home / "images"),
            *(line for line in mounts if str(puller.home) in line),
            *puller.home.glob("images/scratch/*"),
            *puller.home.glob("volume/*/*"),
        }

    top = layer(file("mark", "whole"))
    image = registry.push("public/app", oci.Image([busybox_layer(), top]))
    registry.stored(top.blob.digest).write_bytes(top.blob.data[::-1])
    before = holdings()
    with pytest.raises(BuildException, match=f"layer {top.blob.digest[7:19]} is corrupt"):
        Template.build(Template().from_image(image), "app", **client_of(puller))
    (good_layers_disk,) = holdings() - before
    assert good_layers_disk.parent.name == "files"

    registry.stored(top.blob.digest).write_bytes(top.blob.data)
    log = []
    Template.build(
        Template().from_image(image), "app", on_build_logs=log.append, **client_of(puller)
    )
    assert sum("Reusing layer" in entry.message for entry in log) == 1
    with Sandbox.create("app", **client_of(puller)) as sandbox:
        assert lines(sandbox, "cat /mark") == ["whole"]
