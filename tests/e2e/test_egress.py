"""What real sandboxes reach. tests/unit/network checks the blocks, in a world of its own."""

import subprocess

import pytest
from e2b import CommandExitException, Sandbox

PIP_DOWNLOAD = "python3 -m pip download --disable-pip-version-check --retries 0 -d /tmp/got six"


def test_pip_works(sandbox):
    sandbox.commands.run(PIP_DOWNLOAD, timeout=120)
    assert sandbox.files.list("/tmp/got")[0].name.startswith("six-")


def test_apt_works(sandbox):
    install = "apt-get update --error-on=any && apt-get install -y hello"
    sandbox.commands.run(install, user="root", timeout=240)
    assert sandbox.commands.run("hello").stdout == "Hello, world!\n"


def test_without_internet_even_names_fail_but_localhost_works(server):
    with Sandbox.create("base", allow_internet_access=False) as sandbox:
        with pytest.raises(CommandExitException) as failure:
            sandbox.commands.run(PIP_DOWNLOAD)
        assert "No matching distribution" in failure.value.stderr
        assert sandbox.commands.run("getent hosts pypi.org || echo none").stdout == "none\n"
        assert "localhost" in sandbox.commands.run("getent -s files hosts localhost").stdout
    with Sandbox.create("base") as successor:
        assert "pypi.org" in successor.commands.run("getent ahostsv4 pypi.org").stdout


def test_an_extra_authority_is_trusted(make_server, tmp_path):
    pem = tmp_path / "both.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key -out ca"
    names = ["-addext", "subjectAltName=DNS:localhost"]
    subprocess.run([*request.split(), *names], cwd=tmp_path, capture_output=True, check=True)
    pem.write_text((tmp_path / "key").read_text() + (tmp_path / "ca").read_text())
    server = make_server({"AENV_NETWORK__EXTRA_CA_CERTIFICATES": str(tmp_path / "ca")})
    sandbox = Sandbox.create("base", **server.sdk)
    sandbox.files.write("both.pem", pem.read_text())
    sandbox.commands.run("openssl s_server -www -accept 4443 -cert both.pem", background=True)
    url = "https://localhost:4443"
    sandbox.commands.run(f"curl -fsS --retry 5 --retry-connrefused {url}")
    opened = f"import urllib.request as web; print(web.urlopen('{url}').status)"
    assert sandbox.commands.run(f'python3 -c "{opened}"').stdout == "200\n"
