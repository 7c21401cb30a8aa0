"""Reading and rewriting image names. Nothing here is fetched."""

import pytest
from pydantic import ValidationError

from aenv_core.images.reference import parse_reference, rewrite
from aenv_core.model.errors import ImageError
from aenv_core.settings.images import ImageSettings

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("text", "full"),
    [
        ("ubuntu", "docker.io/library/ubuntu:latest"),
        ("python:3.13-slim", "docker.io/library/python:3.13-slim"),
        ("team/app__x", "docker.io/team/app__x:latest"),
        ("index.docker.io/ubuntu:24.04", "docker.io/library/ubuntu:24.04"),
        ("localhost/app", "localhost/app:latest"),
        ("Registry.Example:5000/a/b/c:V1", "registry.example:5000/a/b/c:V1"),
        ("[::1]:5000/app", "[::1]:5000/app:latest"),
        (f"ubuntu@{DIGEST}", f"docker.io/library/ubuntu@{DIGEST}"),
        (f"ubuntu:1@{DIGEST}", f"docker.io/library/ubuntu:1@{DIGEST}"),
    ],
)
def test_names_are_completed_as_docker_does(text, full):
    assert str(parse_reference(text)) == full


@pytest.mark.parametrize(
    "text",
    [
        *("", "Ubuntu", "ubuntu:", "ubuntu\n", "a b", "a//b", "a/../b", "a?x=1", "a@sha256:12"),
        *("https://r.example/a", "me@r.example/a", "r.example:99999/a", "r.example/", "a" * 5000),
    ],
)
def test_a_malformed_name_is_refused_in_one_line(text):
    with pytest.raises(ImageError, match=r"^.{1,320} is not an image name.*\Z"):
        parse_reference(text)


@pytest.mark.parametrize(
    ("text", "rewritten"),
    [
        ("ubuntu:22.04", "mirror.example/hub/library/ubuntu:22.04"),
        ("ubuntu:24.04", "localhost/aenv-base:latest"),
        (f"ubuntu@{DIGEST}", f"mirror.example/hub/library/ubuntu@{DIGEST}"),
        ("python:3", "mirror.example/py:3"),
        ("python-extra:3", "mirror.example/hub/library/python-extra:3"),
        (f"node:20@{DIGEST}", f"mirror.example/node:22@{DIGEST}"),
        ("r.example/a/b", "other.example:5000/a/b:latest"),
        ("r.example:5000/a", "r.example:5000/a:latest"),
        ("r.example.evil/a", "r.example.evil/a:latest"),
    ],
)
def test_the_longest_rewrite_of_whole_parts_applies(text, rewritten):
    rules = {
        "docker.io": "mirror.example/hub",
        "docker.io/library/ubuntu:24.04": "localhost/aenv-base",
        "index.docker.io/library/python": "mirror.example/py",
        "docker.io/library/node": "mirror.example/node:22",
        "r.example": "other.example:5000",
    }
    assert str(rewrite(parse_reference(text), ImageSettings(rewrites=rules).rewrites)) == rewritten


@pytest.mark.parametrize(
    "settings",
    [
        {"rewrites": {"ubuntu": "mirror.example/ubuntu"}},
        {"rewrites": {"ubuntu:24.04": "mirror.example/ubuntu"}},
        {"rewrites": {"docker.io": "https://mirror.example"}},
        {"rewrites": {"docker.io/library/ubuntu:24.04": "mirror.example"}},
        {"plain_http": ["http://mirror.example"]},
        {"debian_mirror": "mirror.example"},
    ],
)
def test_settings_that_could_never_apply_are_refused(settings):
    with pytest.raises(ValidationError):
        ImageSettings(**settings)
