"""`aenv pull`, `aenv build` and `aenv template`."""

import re

import httpx
import pytest

from tests.support.cli import aenv, failure, import_image, rows, run, unique
from tests.support.oci import busybox_layer, file


@pytest.fixture(scope="module")
def image(server, tmp_path_factory):
    return import_image(server, tmp_path_factory.mktemp("image"), busybox_layer(file("mark", "1")))


def listed(name):
    return next((row for row in rows("template", "list") if name in row["names"]), None)


def output_in(template, script):
    sandbox = aenv("start", "-d", template).strip()
    try:
        return aenv("exec", sandbox, "sh", "-c", script)
    finally:
        aenv("rm", sandbox)


def test_pull_names_the_template_and_waits_for_a_port_without_bash(image):
    name = image.removeprefix("localhost/").removesuffix(":1")
    server = "sleep 0.2; exec httpd -f -p 8080 -h /"
    printed = aenv("pull", image, "--start-cmd", server, "--probe", 8080, "--memory", 256)
    row = listed(name)
    assert (row["buildStatus"], row["memoryMB"]) == ("ready", 256)
    assert printed.splitlines() == [
        f"Created template {row['templateID']} (build {row['buildID']})",
        f"Build succeeded: template {row['templateID']} is ready.",
    ]
    assert output_in(row["templateID"][:8], "wget -qO- 127.0.0.1:8080/mark") == "1"
    assert re.search(f"^{name} .* ready ", aenv("templates", "ls", "--output", "table"), re.M)
    assert aenv("template", "rm", name) == f"Deleted template {row['templateID']}\n"
    assert listed(name) is None


def test_a_build_goes_on_when_nobody_waits(image):
    name = unique("slow")
    result = run("pull", image, "--name", name, "--ready-cmd", "sleep 5", "--timeout", 1)
    assert result.returncode == 1
    assert f"`aenv template watch {name}`" in result.stderr.splitlines()[-1]
    assert "Build succeeded" in aenv("template", "watch", name)
    hint = aenv("pull", "-d", image, "--name", f"{name}:v1").splitlines()[-1]
    assert "Build succeeded" in aenv(*hint.removeprefix("Watch with: aenv ").split())
    aenv("template", "delete", name)


def test_watch_skips_a_build_that_was_never_started(server, image):
    def register():
        headers = {"X-API-Key": server.api_key}
        httpx.post(
            f"{server.url}/v3/templates", json={"name": name}, headers=headers
        ).raise_for_status()

    name = unique("waiting")
    register()
    assert "no build that has been started" in failure("template", "watch", name)
    aenv("pull", image, "--name", name)
    register()
    assert "Build succeeded" in aenv("template", "watch", name)
    aenv("template", "delete", name)


def test_build_takes_a_context_arguments_a_target_and_an_image(image, tmp_path):
    (tmp_path / "context").mkdir()
    (tmp_path / "context/data").write_text("copied")
    lines = ["FROM absent.invalid/x AS first", "ARG WORD", "COPY data /", "RUN echo $WORD > /word"]
    text = "\r\n".join([*lines, "FROM first", "RUN false"])
    (tmp_path / "Dockerfile").write_text(text, encoding="utf-8-sig")
    name = unique("built")
    options = ["--context", "context", "--build-arg", "WORD= said", "--target", "first"]
    aenv("build", "./Dockerfile", "--name", name, "--image", image, *options, cwd=tmp_path)
    assert output_in(name, "cat /mark /data /word") == "1copiedsaid\n"
    aenv("template", "delete", name)


def test_a_failed_build_shows_its_log_without_escapes(image, tmp_path):
    (tmp_path / "Dockerfile").write_text(f"FROM {image}\nRUN printf 'a\\033]0;x\\ab'; exit 3\n")
    name = unique("failed")
    for arguments in (["build", tmp_path, "--name", name], ["template", "watch", name]):
        result = run(*arguments)
        assert result.returncode == 1
        assert "a ]0;x b" in result.stderr
        assert re.match("Error: the build failed: .*line 2", result.stderr.splitlines()[-1])
    aenv("template", "delete", name)


def test_a_refused_build_leaves_no_template(image, tmp_path):
    (tmp_path / "Dockerfile").write_text(f"FROM {image}\n\nFROBNICATE x\n")
    name = unique("refused")
    assert "line 3" in failure("build", tmp_path / "Dockerfile", "--name", name)
    assert listed(name) is None
