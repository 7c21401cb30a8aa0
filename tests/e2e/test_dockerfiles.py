"""What buildah cannot vouch for: the cache, start commands, failures and bare images."""

import os
import re
import subprocess
import uuid

import pytest

from tests.support import oci
from tests.support.dockerfiles import Builds, write_image
from tests.support.envd import wait_until


@pytest.fixture(scope="module")
def builds(server):
    return Builds(server)


@pytest.fixture(scope="module")
def image(builds, tmp_path_factory):
    return builds.add_image(write_image(tmp_path_factory.mktemp("image")))


def output(builds, result, command):
    with builds.sandbox(result) as sandbox:
        return sandbox.commands.run(command).stdout.split()


def test_only_what_changed_runs_again(builds, image, tmp_path):
    dockerfile = f"""FROM {image} AS tools
        COPY tool /
        FROM {image}
        COPY first /
        ARG FLAVOUR=plain
        COPY --from=tools /tool /
        COPY second /
        RUN echo $FLAVOUR > /flavour
    """

    def edit(name):
        (tmp_path / name).write_text(uuid.uuid4().hex)

    def steps_run(text=dockerfile, **fields):
        return builds.build(text, tmp_path, **fields).steps_run

    for name in ("tool", "first", "second"):
        edit(name)
    assert steps_run() == [2, 4, 6, 7, 8]
    os.utime(tmp_path / "first", (1, 1))
    assert steps_run(f"# a comment\n{dockerfile.replace('COPY', 'copy')}") == []
    assert steps_run(buildArgs={"FLAVOUR": "spiced"}) == [8]
    (tmp_path / "second").chmod(0o600)
    assert steps_run() == [7, 8]
    edit("tool")
    result = builds.build(dockerfile, tmp_path)
    assert result.steps_run == [2, 6, 7, 8]
    tool = (tmp_path / "tool").read_text()
    assert output(builds, result, "cat /flavour /tool; echo $FLAVOUR") == ["plain", tool]
    assert steps_run(target="tools", force=True) == [2]


def test_a_bare_image_gives_and_takes_everything_and_runs_its_entrypoint(builds, tmp_path):
    source = """
        #include <fcntl.h>
        #include <stdio.h>
        #include <sys/xattr.h>
        int main(int count, char **words) {
            char value[99] = "";
            int size = getxattr("/got/file", "security.capability", value, sizeof value);
            getxattr("/got/file", "user.note", value, sizeof value);
            dprintf(creat("/report", 0644), "%s %d %.4s", words[count - 1], size, value);
        }
    """
    compile_it = ["gcc", "-static", "-xc", "-", "-o", tmp_path / "program"]
    subprocess.run(compile_it, input=source, text=True, check=True)
    xattrs = {"security.capability": oci.NET_RAW_CAPABILITY, "user.note": b"kept"}
    large = os.urandom(5 << 20)  # more than a stream's window
    layer = oci.layer(oci.file("data/file", large, uid=7, gid=8, xattrs=xattrs))
    layout = tmp_path / f"i-{uuid.uuid4().hex}"
    oci.write_layout(layout, {None: oci.Image([layer]).manifest()})
    dockerfile = f"""FROM scratch
        COPY --from={builds.add_image(layout)} / /whole/
        FROM scratch
        COPY --from=0 /whole/data /got
        COPY program /
        ENTRYPOINT ["/program"]
        CMD ["it's $HOME"]
    """
    with builds.sandbox(builds.build(dockerfile, tmp_path)) as sandbox:
        files = sandbox.files
        wait_until(lambda: files.exists("/report") and files.read("/report"))
        assert files.read("/report") == "it's $HOME 20 kept"
        assert files.read("/got/file", format="bytes") == large
        assert (files.get_info("/got/file").owner, files.get_info("/got/file").group) == ("7", "8")


def test_the_command_runs_on_in_every_sandbox_unless_another_is_given(builds, tmp_path):
    image = builds.add_image(write_image(tmp_path, Entrypoint=["env", "VIA=image"]))
    command = "echo $$ > pid; echo $VIA $(id -un) > up; sleep 999"
    dockerfile = f"FROM {image}\nWORKDIR /tmp\nUSER new\nCMD {command}"
    waited = "until [ -s up ]; do sleep 0.1; done; cat up"
    result = builds.build(dockerfile)
    assert output(builds, result, f"{waited}; kill -0 $(cat pid)") == ["image", "new"]
    result = builds.build(dockerfile, startCmd="echo given > up", readyCmd="test -s up")
    assert output(builds, result, waited) == ["given"]


def test_a_command_that_fails_fails_the_build_only_if_it_is_waited_for(builds, image):
    dockerfile = f'FROM {image}\nCMD ["no-such-program"]'
    assert "start without ENTRYPOINT and CMD: cannot run" in builds.build(dockerfile).log
    assert "no-such-program" in builds.attempt(dockerfile, readyCmd="false").failure


def test_patterns_find_only_a_stages_files_and_archives_keep_their_modes(builds, image, tmp_path):
    (tmp_path / "a.tar").write_bytes(oci.tar(oci.file("app/.env", mode=0o640), oci.file("other")))
    dockerfile = f"""FROM {image}
        ADD --chmod=777 a.tar /source/
        FROM {image}
        COPY --from=0 /source/app/.* /[dps][ery][vos]* /got/
    """
    found = output(builds, builds.build(dockerfile, tmp_path), "ls -A /got; stat -c %a /got/.env")
    assert found == [".env", "640"]


@pytest.mark.parametrize(("count", "size"), [(1, 100 << 30), (100, 1 << 30)])
def test_sparse_files_that_cannot_fit_are_refused_unwritten(builds, image, tmp_path, count, size):
    """A disk that had filled up would name a file of the destination."""
    hole = {"GNU.sparse.major": "1", "GNU.sparse.minor": "0", "GNU.sparse.realsize": str(size)}
    holes = (oci.file(f"hole{n}", b"0\n", pax_headers=hole) for n in range(count))
    (tmp_path / "a.tar").write_bytes(oci.tar(*holes))
    failure = builds.attempt(f"FROM {image}\nADD a.tar /", tmp_path).failure
    assert failure == "Dockerfile line 2: the files do not fit in a disk of 10240 MB"
    maker = f"FROM {image}\nWORKDIR /made\nRUN truncate -s {size} $(seq {count})\nFROM {image}"
    for line in ("COPY --from=0 /made /got", "RUN --mount=from=0,source=/made,target=/got true"):
        failure = builds.attempt(f"{maker}\n{line}").failure
        assert re.fullmatch(r"Dockerfile line 5: path '/made/\d+' .*no space left.*", failure)


def test_from_image_replaces_the_base_of_the_last_stage(builds, image):
    result = builds.build("FROM localhost/never AS a\nFROM a\nRUN pwd > /at", fromImage=image)
    assert output(builds, result, "cat /at; id -u; pwd") == ["/", "0", "/"]


@pytest.mark.parametrize(
    ("line", "message", "steps_run"),
    [
        ("RUN echo oh no; exit 7", "`RUN echo oh no; exit 7` failed with exit status 7: oh no", 1),
        ("COPY --from=0 /absent /", "'/absent' does not exist", 1),
        ("COPY --chown=nemo <<A /a\nA", "nemo", 1),
        ("COPY --from=0 /etc/group /etc/passwd /both", "a destination that ends with /", 1),
        ('RUN ["/bin/bash", "-c", "true"]', "cannot run '/bin/bash'", 1),
        ("RUN --mount=from=0,source=/absent,target=/a true", "'/absent' does not exist", 1),
        ("RUN --mount=type=tmpfs,target=.. true", "the target of a mount cannot be /", 1),
        ("RUN --mount=source=absent,target=/a true", "'absent' is not in the context", 0),
        ("COPY absent /", "'absent' is not in the context", 0),
        ("COPY --from=Not:An:Image / /", "is not an image name", 0),
        ("ADD $URL /", "a URL (https) as a source is not supported", 0),
    ],
)
def test_a_failure_names_its_line(builds, image, line, message, steps_run):
    result = builds.attempt(f"FROM {image}\nFROM {image}\n\nARG URL=https://host.invalid\n{line}")
    assert result.failure.startswith("Dockerfile line 5: ")
    assert message in result.failure
    assert len(result.steps_run) == steps_run


def test_what_is_wrong_in_any_case_is_refused_at_once(builds):
    *_, reply = builds.request("FROM scratch\nRUN --mount=type=secret,id=a,required true")
    assert reply.status_code == 400
    assert reply.json()["message"].startswith("Dockerfile line 2: --mount=type=secret is required")
    *_, reply = builds.request("FROM scratch\nCOPY a /", filesHash="0" * 64)
    assert (reply.status_code, "not uploaded" in reply.text) == (400, True)


def test_builds_that_need_two_guests_share_one_bench(make_server, tmp_path):
    builds = Builds(make_server({"AENV_TEMPLATES__MAX_PARALLEL_BUILDS": "1"}))
    image = builds.add_image(write_image(tmp_path))
    texts = [f"FROM scratch\nCOPY --from={image} /etc/group /{name}" for name in "ab"]
    started = [builds.request(text) for text in texts]
    assert [builds.finish(*each).status["status"] for each in started] == ["ready", "ready"]
