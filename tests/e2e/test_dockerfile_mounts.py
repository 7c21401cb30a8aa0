"""What a `RUN --mount` shows is there in its step, and gone from the result."""

import uuid

import pytest

from tests.support import oci
from tests.support.dockerfiles import Builds, write_image


@pytest.fixture(scope="module")
def builds(server):
    return Builds(server)


@pytest.fixture(scope="module")
def image(builds, tmp_path_factory):
    given = (
        oci.folder("srv", 0o750, uid=7, gid=8),
        oci.file("srv/deep/given", "image", uid=7, gid=8, mode=0o640),
        oci.symlink("alias", "srv"),
    )
    return builds.add_image(write_image(tmp_path_factory.mktemp("image"), *given))


def results(builds, result):
    """The tree, and the words that steps have written to /seen."""
    tree = builds.describe(result)["tree"]
    return tree, tree.pop("seen")[2].decode().split()


@pytest.fixture(scope="module")
def untouched(builds, image):
    return builds.describe(builds.build(f"FROM {image}"))["tree"]


def test_a_cache_lasts_through_the_build_and_is_not_in_the_result(builds, image, untouched):
    dockerfile = f"""FROM {image} AS first
        RUN --mount=type=cache,target=/d touch /d/x
        FROM first
        RUN --mount=type=cache,target=/d --mount=type=tmpfs,dst=/d/tmp ls /d > /seen; touch /d/tmp/t
        RUN --mount=type=cache,target=/d,ro touch /d/lost
        ARG WHERE=/new/er NOTE
        RUN --mount=type=cache,id=/d,target=$WHERE,sharing=locked \\
            --mount=type=cache,target=/alias \\
            (ls $WHERE; ls -A /srv; echo $NOTE) >> /seen; touch /srv/y; chmod 666 /seen
        USER app
        RUN --mount=type=cache,target=/own,uid=1000,gid=5,mode=0700 \\
            touch /own/x && stat -c %a:%u:%g /own >> /seen
        USER root
    """
    tree, seen = results(builds, builds.build(dockerfile))
    assert seen == ["tmp", "x", "x", "700:1000:5"]
    assert tree == untouched
    again = builds.build(dockerfile, buildArgs={"NOTE": "again"})
    assert again.steps_run == [7, 11]
    assert results(builds, again) == (untouched, ["tmp", "x", "x", "again", "700:1000:5"])


def test_binds_show_the_context_a_stage_and_an_image(builds, image, untouched, tmp_path):
    (tmp_path / "src").mkdir(0o711)
    for name in ("src/code", "one", "ignored"):
        (tmp_path / name).write_text(f"{name}\n")
    (tmp_path / ".dockerignore").write_text("ignored\n.dockerignore")
    dockerfile = f"""FROM {image} AS maker
        RUN mkdir -m 770 /made && echo stage > /made/file && chown -R 3:4 /made
        FROM {image}
        RUN --mount=target=/srv,rw --mount=type=cache,target=/srv/src/out \\
            cd /srv && ls . src > /seen && rm one && touch new src/out/built
        WORKDIR /srv
        RUN --mount=type=bind,source=one,target=deep/given --mount=src=src,dst=/a/b \\
            (cat deep/given /a/b/code; stat -c %a /a/b) >> /seen
        RUN --mount=type=bind,from=maker,source=/made,target=. --mount=from=0,target=/whole \\
            --mount=from={image},source=/alias/deep/given,target=/file \\
            --mount=type=cache,from=maker,source=/made,target=/seeded \\
            (stat -c %a:%u:%g .; cat file /whole/made/file /seeded/file /file) >> /seen
    """
    tree, seen = results(builds, builds.build(dockerfile, tmp_path))
    assert seen[:6] == [".:", "one", "src", "src:", "code", "out"]
    assert seen[6:] == ["one", "src/code", "711", "770:3:4", "stage", "stage", "stage", "image"]
    assert tree == untouched


def test_a_step_runs_again_when_what_it_binds_has_changed(builds, image, tmp_path):
    dockerfile = f"""FROM {image} AS maker
        COPY staged /
        FROM {image}
        RUN --mount=source=bound,target=/b cat /b > /seen
        RUN --mount=from=maker,target=/m cat /m/staged >> /seen
    """

    def steps_run_after_editing(*names, **fields):
        for name in names:
            (tmp_path / name).write_text(f"{uuid.uuid4().hex}\n")
        result = builds.build(dockerfile, tmp_path, **fields)
        expected = [(tmp_path / name).read_text().strip() for name in ("bound", "staged")]
        assert results(builds, result)[1] == expected
        return result.steps_run

    assert steps_run_after_editing("staged", "bound") == [2, 4, 5]
    assert steps_run_after_editing("other") == []
    assert steps_run_after_editing("staged") == [2, 5]
    assert steps_run_after_editing("bound") == [4, 5]
    assert steps_run_after_editing(force=True) == [2, 4, 5]


def test_a_tmpfs_starts_empty_and_secrets_are_absent(builds, image):
    dockerfile = f"""FROM {image}
        RUN echo > /seen && chmod 666 /seen
        RUN --mount=type=tmpfs,target=/srv,size=1m --mount=type=tmpfs,target=/kept/tmp \\
            --mount=type=tmpfs,target=/dev/shm \\
            (ls -A /srv; stat -c %a /srv /kept/tmp) >> /seen; touch /srv/a /kept/tmp/a /kept/b
        USER new
        RUN --mount=type=tmpfs,target=/home/new/tmp touch ~/tmp/a
        RUN --mount=type=secret,id=a --mount=type=secret,id=b,env=B --mount=type=ssh \\
            test ! -e /run/secrets/a && echo ${{B-unset}}. $SSH_AUTH_SOCK >> /seen; \\
            find ~ /kept >> /seen
        USER root
    """
    tree, seen = results(builds, builds.build(dockerfile))
    assert seen[:4] == ["750", "1777", ".", "/run/buildkit/ssh_agent.0"]
    assert seen[4:] == ["/home/new", "/kept", "/kept/b"]
    assert [name for name in tree if name.startswith("srv/")] == ["srv/deep", "srv/deep/given"]
