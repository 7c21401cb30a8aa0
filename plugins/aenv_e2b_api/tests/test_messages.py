"""What clients send is read exactly, or refused by name."""

import json
import re

import pytest

from aenv_core.model.errors import InvalidRequestError, UnsupportedError
from aenv_core.model.recipe import (
    Copy,
    FromImage,
    Recipe,
    RegistryLogin,
    Run,
    SetEnv,
    SetUser,
    SetWorkdir,
)
from aenv_e2b_api.envd.process_messages import Input, Selector, Start
from aenv_e2b_api.rest.creating import NewSandbox
from aenv_e2b_api.rest.recipes import BuildStart


def new_sandbox(**fields):
    return NewSandbox.parse(json.dumps({"templateID": "base", **fields}))


def recipe(**fields):
    return BuildStart.parse(json.dumps({"fromImage": "debian", **fields})).recipe()


def test_defaults_that_ask_for_nothing_are_accepted():
    request = new_sandbox(
        autoPause=False,
        autoResume={"enabled": False},
        mcp=None,
        metadata=None,
        volumeMounts=[],
        network={"allowOut": [], "allowPublicTraffic": True},
        allow_internet_access=False,
    )
    assert (request.template, request.allow_internet_access) == ("base", False)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"iam": {"tokens": {"aws": {}}}}, "iam"),
        ({"customExtensionParams": {"a": 1}}, "customExtensionParams"),
        ({"network": {"httpsPorts": [8443]}}, "network.httpsPorts"),
        ({"network": {"egressProxy": {"address": "a.test:1080"}}}, "network.egressProxy"),
    ],
)
def test_a_missing_feature_is_named(fields, name):
    with pytest.raises(UnsupportedError, match=re.escape(f"'{name}' is not supported")):
        new_sandbox(**fields)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"colour": "red"}, "unknown field 'colour'"),
        ({"network": {"speed": 1}}, "unknown field 'network.speed'"),
        ({"network": {"maskRequestHost": "a.test\n"}}, "'network.maskRequestHost'"),
        ({"network": {"allowOut": ["a.test"] * 1025}}, "'network.allowOut'"),
        ({"network": 3}, "network must be a JSON object"),
        ({"timeout": -1}, "'timeout'"),
        ({"timeout": True}, "'timeout'"),
        ({"timeout": float("nan")}, "'timeout'"),
        ({"cpuCount": 0}, "'cpuCount'"),
        ({"envVars": {"A\n": 1}}, r"'envVars.A\n'"),
        ({"templateID": None}, "'templateID'"),
    ],
)
def test_a_bad_field_is_named_in_one_line(fields, complaint):
    with pytest.raises(InvalidRequestError, match=re.escape(complaint)) as caught:
        new_sandbox(**fields)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("payload", [b"{", b"\xff", b"[]", b"null", b"[" * 10_000])
def test_the_request_must_be_a_json_object(payload):
    with pytest.raises(InvalidRequestError, match="JSON"):
        NewSandbox.parse(payload)


@pytest.mark.parametrize("text", ["+/8=", "+/8", "-_8=", "-_8"])
def test_bytes_come_in_any_base64(text):
    assert Input.parse(json.dumps({"stdin": text})).stdin == b"\xfb\xff"


@pytest.mark.parametrize("value", ["a", "a b!", "é", 5])
def test_other_text_is_not_bytes(value):
    with pytest.raises(InvalidRequestError, match="'stdin'"):
        Input.parse(json.dumps({"stdin": value}))


def test_omitted_stdin_means_a_pipe():
    assert Start.parse('{"process":{"cmd":"cat"}}').stdin is True


def test_every_step_is_translated():
    from_js = {"resolveSymlinks": True, "gzip": False}
    steps = [
        {"type": "RUN", "args": ["make", "root"]},
        {"type": "COPY", "args": ["*.c", "/src/", "user", "0755"], "filesHash": "ab"} | from_js,
        {"type": "COPY", "args": ["a", "b", "", ""], "filesHash": "cd", "forceUpload": True},
        {"type": "ENV", "args": ["A", "1", "B", "$A"], "force": True},
        {"type": "WORKDIR", "args": ["/src"], "force": True},
        {"type": "USER", "args": ["user"]},
    ]
    login = {"type": "registry", "username": "me", "password": "secret"}
    assert recipe(steps=steps, startCmd="serve", readyCmd="", fromImageRegistry=login) == Recipe(
        FromImage("debian", RegistryLogin("me", "secret")),
        (
            Run("make", "root"),
            Copy("ab", "*.c", "/src/", "user", 0o755),
            Copy("cd", "a", "b"),
            SetEnv((("A", "1"), ("B", "$A"))),
            SetWorkdir("/src"),
            SetUser("user"),
        ),
        start_command="serve",
        rebuild_from=3,
    )
    assert recipe(steps=steps, force=True).rebuild_from == 0


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"fromTemplate": "base"}, "either fromImage or fromTemplate"),
        ({"fromImage": None}, "either fromImage or fromTemplate"),
        ({"fromImageRegistry": {"type": "gcp", "serviceAccountJson": "{}"}}, "not supported"),
        ({"steps": [{"type": "EXPOSE", "args": ["80"]}]}, "step 1: the type 'EXPOSE'"),
        ({"steps": [{"type": "RUN"}]}, "step 1: RUN takes"),
        ({"steps": [{"type": "ENV", "args": ["A"]}]}, "step 1: ENV takes"),
        ({"steps": [{"type": "COPY", "args": ["a", "b"]}]}, "filesHash"),
        ({"steps": [{"type": "COPY", "args": ["a", "b", "", "9"], "filesHash": "a"}]}, "octal"),
    ],
)
def test_a_bad_recipe_is_refused(fields, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        recipe(**fields)


def test_a_pid_is_a_number_or_its_digits():
    assert Selector.parse('{"pid": 7}') == Selector.parse('{"pid": "7"}') == Selector(pid=7)
    for wrong in ("true", '"1_0"', "-1"):
        with pytest.raises(InvalidRequestError, match="pid"):
            Selector.parse(f'{{"pid": {wrong}}}')
