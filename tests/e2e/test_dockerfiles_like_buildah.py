"""A Dockerfile gives the files, user, folder and variables that buildah gives."""

import bz2
import gzip
import lzma
import os
import tarfile

import pytest

from tests.support import oci
from tests.support.dockerfiles import Buildah, Builds, write_image

pytestmark = pytest.mark.large


@pytest.fixture(scope="module")
def builders(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("buildah")
    builds, buildah = Builds(server), Buildah(folder)
    layouts = {
        "BASE": write_image(folder),
        "CONFIGURED": write_image(
            folder,
            oci.folder("srv", uid=1000),
            oci.file("srv/given", "by the image", uid=7, gid=8, mode=0o640),
            User="app",
            WorkingDir="/srv",
            Env=["PATH=/bin", "FROM_IMAGE=image"],
        ),
    }
    for layout in layouts.values():
        buildah.add_image(layout)
    return builds, buildah, {key: builds.add_image(layout) for key, layout in layouts.items()}


@pytest.fixture
def compare(builders, tmp_path):
    """Debian's buildah lacks a few features, so it may be given an `equivalent`."""
    builds, buildah, images = builders

    def named(text):
        for key, name in images.items():
            text = text.replace(key, name)
        return text

    def compare(dockerfile, equivalent=None, target="", **arguments):
        ours = builds.request(named(dockerfile), tmp_path, buildArgs=arguments, target=target)
        options = [f"--build-arg={name}={value}" for name, value in arguments.items()]
        options += [f"--target={target}"] if target else []
        theirs = buildah.describe(named(equivalent or dockerfile), tmp_path, *options)
        result = builds.finish(*ours)
        assert not result.failure, result.log
        found = builds.describe(result)
        pairs = {
            name: (found["tree"].get(name), theirs["tree"].get(name))
            for name in found["tree"] | theirs["tree"]
        }
        assert [
            f"{name}: {ours} != {other}" for name, (ours, other) in pairs.items() if ours != other
        ] == []
        assert found["env"] == theirs["env"]
        assert found == theirs
        return found

    return compare


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def test_copy_from_the_context(compare, tmp_path):
    names = ["a.txt", "b.txt", ".hidden.txt", "my file", "app/run", "app/deep/é", "app/x.log"]
    write(tmp_path, {name: name for name in [*names, "app/keep.log", "app/tmp/x", "app/tmp/y"]})
    write(tmp_path, {".dockerignore": "# noise\n**/*.log\n!app/keep.log\napp/tmp\n!app/tmp/y\n"})
    (tmp_path / "app/run").chmod(0o750)
    (tmp_path / "app/deep").chmod(0o700)
    (tmp_path / "app/empty").mkdir()
    (tmp_path / "app/soft").symlink_to("../nowhere")
    (tmp_path / "app/hard").hardlink_to(tmp_path / "app/run")
    (tmp_path / "linked").symlink_to("app/deep")
    os.chown(tmp_path / "a.txt", 55, 66)
    found = compare("""
        FROM BASE
        RUN mkdir -p /merged/deep /real && chown 9:9 /merged /merged/deep && ln -s real /alias
        USER app
        COPY app /new/app
        COPY app/ /merged
        COPY a.txt /alias
        COPY a.txt renamed
        COPY *.txt /texts/
        COPY ["my file", "./app/../b.txt", "/two words/"]
        COPY linked /followed
        COPY --chown=app:extra --chmod=750 app/deep a.txt /owned/sub/
        COPY --chown=app b.txt /by-name
        COPY --chown=42 b.txt /by-number
        COPY . /all
    """)
    assert found["tree"]["renamed"][1] == "644 0:0"
    assert {"all/app/tmp/y", "all/app/keep.log"} <= found["tree"].keys()
    assert not {"all/app/tmp/x", "all/app/x.log"} & found["tree"].keys()


def test_stages(compare):
    found = compare(
        """
        ARG IMAGE=BASE
        FROM $IMAGE AS maker
        ENV MADE=maker
        WORKDIR /made
        RUN mkdir -p sub/private && echo 1 > sub/one && ln sub/one sub/same && ln -s one sub/soft \\
         && echo 2 > two.bin && echo 3 > .three.bin && mkfifo sub/pipe && ln -s two.bin link \\
         && chown -hR 1000:2000 sub && chmod 2711 sub/private && chmod 4755 sub/one
        FROM BASE AS unneeded
        RUN false
        FROM scratch AS bare
        COPY --from=maker /made /kept
        FROM maker AS final
        RUN echo $MADE > child
        COPY --from=bare /kept /again
        COPY --from=0 --chown=app:app /made/sub /chowned/
        COPY --from=0 --chmod=600 made/*.bin bins/
        COPY --from=maker /made/link /followed
        COPY --from=CONFIGURED /srv/given .
        FROM BASE
        RUN false
        """,
        target="final",
    )
    assert found["tree"]["again/sub/same"][1] == "4755 1000:2000"
    assert ["again/sub/one", "again/sub/same"] in found["tree"]["hard links"]


def test_variables_users_and_shells(compare):
    found = compare(
        r"""
        ARG GLOBAL=global UNSEEN=unseen
        FROM CONFIGURED
        RUN echo "$(id -u) $(id -G) $PWD $HOME [$GLOBAL]" > first
        ARG GLOBAL
        ARG GIVEN=default
        ARG OTHER="$GLOBAL and more"
        ARG WHO=app
        ENV A="two words" B='$A stays' C=\$A D=${FROM_IMAGE}:${UNSET:-fallback}:${GIVEN:+set}
        ENV A=changed E=$A
        ENV LEGACY one "two" $GIVEN
        ENV PATH=/opt/bin:$PATH QUOTE="say \"hi\" \n"
        USER root
        LABEL a=b
        EXPOSE 80/tcp
        STOPSIGNAL SIGINT
        HEALTHCHECK --interval=5s CMD false
        WORKDIR /work
        WORKDIR ../work/$GIVEN
        RUN echo 'export PROFILE=read' > /etc/profile
        RUN echo "$GLOBAL|$GIVEN|$OTHER|$UNSEEN|$PROFILE|$0" > seen && rm /etc/profile
        RUN ["touch", "$A; two"]
        SHELL ["/bin/env", "VIA=shell", "sh", "-ec"]
        RUN echo $VIA > via
        USER $WHO:extra
        RUN id -g > /tmp/group
        """,
        GIVEN="given",
    )
    assert found["tree"]["work/given/seen"][2] == b"global|given|global and more|||/bin/sh\n"
    assert found["env"]["B"] == "$A stays"


def test_add_unpacks_archives_by_their_content(compare, tmp_path):
    archive = oci.tar(
        oci.folder("top", 0o750, uid=5, gid=6),
        oci.file("top/file", "content", uid=5, gid=6, mode=0o604),
        oci.entry("top/hard", tarfile.LNKTYPE, linkname="top/file", uid=5, gid=6, mode=0o604),
        oci.symlink("top/soft", "/absent", mode=0o777),
        oci.entry("top/pipe", tarfile.FIFOTYPE),
    )
    files = {"plain": archive, "a.tgz": gzip.compress(archive), "a.xz": lzma.compress(archive)}
    files |= {"a.bz2": bz2.compress(archive), "text.tar": "text", "text.gz": gzip.compress(b"x")}
    write(tmp_path, files | {"nested/inner.tar": archive})
    found = compare("""
        FROM BASE
        ADD plain /plain
        ADD a.tgz text.tar text.gz nested /mixed/
        ADD a.xz /xz/
        ADD a.bz2 /bz2
        COPY a.tgz /copied/
    """)
    assert found["tree"]["xz/top/hard"][1:] == ("604 5:6", b"content")
    assert {"mixed/text.gz", "mixed/inner.tar", "copied/a.tgz"} <= found["tree"].keys()


def test_heredocs_in_a_file_saved_on_windows(compare, tmp_path):
    write(tmp_path, {"greeting": 'hello "world" $(id)\n', "raw": "hello $WHO\n", "b": "bee\n"})
    dockerfile = """\ufeff# escape=`
from BASE

arg WHO=world
workdir /out
run <<EOF
echo one > script
echo "$WHO" >> script
EOF
run <<-"END"
\t#!/bin/awk -f
\tBEGIN { print "awk" > "shebang" }
\tEND
run cat <<A > first && cat <<'B' > second
$WHO
A
$WHO
B
copy --chown=app --chmod=755 <<EOF greeting
hello "$WHO" $(id)
EOF
copy <<-'raw' <<b both/
\thello $WHO
\traw
bee
b
env DIR=c:\\dir `
    MORE=`$WHO"""
    equivalent = """
        FROM BASE
        WORKDIR /out
        RUN printf 'one\\nworld\\n' > script; echo awk > shebang; echo world > first
        RUN echo '$WHO' > second
        COPY --chown=app --chmod=755 greeting greeting
        COPY raw b both/
        ENV DIR='c:\\dir' MORE='$WHO'
    """
    compare(dockerfile.replace("\n", "\r\n"), equivalent)
