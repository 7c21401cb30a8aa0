import json

import pytest
from e2b import Template

from aenv_tasks.errors import TaskError
from aenv_tasks.recipe import make_recipe
from aenv_tasks.task import load_task

COPYING = {"environment/Dockerfile": "FROM debian\nCOPY data /\n", "environment/data": "one"}


def recipe_of(folder, warn=pytest.fail):
    return make_recipe(load_task(folder.name, folder, warn), warn)


def last(recipe, kind):
    steps = json.loads(Template.to_json(recipe.template))["steps"]
    return [step["args"][0] for step in steps if step["type"] == kind][-1]


@pytest.mark.parametrize(
    ("lines", "user", "workdir"),
    [("", "root", "/"), ("user app", "app", "/"), ("WORKDIR /app", "root", "/app")],
)
def test_user_and_workdir_default_as_in_docker(write_task, lines, user, workdir):
    recipe = recipe_of(write_task({"environment/Dockerfile": f"FROM debian\n{lines}\n"}))
    assert (last(recipe, "USER"), last(recipe, "WORKDIR")) == (user, workdir)


def test_docker_image_wins_but_keeps_the_last_stages_workdir(write_task):
    files = {
        "task.toml": '[environment]\ndocker_image = "ready/made"',
        "environment/Dockerfile": "FROM a\nWORKDIR /x\nFROM b\nWORKDIR /app\nWORKDIR src\n",
    }
    recipe = recipe_of(write_task(files))
    assert json.loads(Template.to_json(recipe.template))["fromImage"] == "ready/made"
    assert recipe.workdir == "/app/src"


def test_the_name_ignores_what_is_not_built(write_task):
    other = COPYING | {"tests/test.sh": "x", "task.toml": "[agent]\ntimeout_sec = 5"}
    assert recipe_of(write_task(COPYING, "a")).name() == recipe_of(write_task(other, "b")).name()


@pytest.mark.parametrize(
    "change",
    [
        {"environment/data": "two"},
        {"environment/Dockerfile": "FROM ubuntu\nCOPY data /\n"},
        {"task.toml": "[environment]\ncpus = 3"},
        {"task.toml": "[environment]\nmemory_mb = 300"},
    ],
)
def test_the_name_follows_what_is_built(write_task, change):
    before = recipe_of(write_task(COPYING)).name()
    assert recipe_of(write_task(COPYING | change)).name() != before


def test_what_the_sdk_skips_is_a_warning_and_not_output(write_task, capsys):
    dockerfile = 'FROM debian\nSHELL ["/bin/zsh", "-c"]\nADD src.tar.gz /src\n'
    warnings = []
    recipe_of(write_task({"environment/Dockerfile": dockerfile}), warnings.append)
    assert warnings == [
        "Dockerfile: Unsupported instruction: SHELL",
        "Dockerfile: ADD copies src.tar.gz without unpacking it",
    ]
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("dockerfile", "named"),
    [("FROM a\nFROM b\n", "Multi-stage"), ("RUN true\n", "FROM"), ("FROM a\nCOPY ../x /", "../x")],
)
def test_a_bad_dockerfile_is_named(write_task, dockerfile, named):
    with pytest.raises(TaskError, match=f"environment/Dockerfile: .*{named}"):
        recipe_of(write_task({"environment/Dockerfile": dockerfile}))


@pytest.mark.parametrize(
    ("line", "warns"),
    [
        ("ENV P='a$b'", True),
        (r'ENV A=1 Q="c\$d"', True),
        (r"ENV Q c\$d", True),
        ("ARG P='$b'", True),
        ("ENV A='a' PATH=$PATH:/x B='b'", False),
        ("ENV A=\"it's $HOME's\"", False),
        (r'ENV A="\\$HOME"', False),
        ("RUN echo '$b'", False),
    ],
)
def test_a_dollar_that_loses_its_quoting_is_a_warning(write_task, line, warns):
    warnings = []
    recipe_of(write_task({"environment/Dockerfile": f"FROM debian\n{line}\n"}), warnings.append)
    assert [warning.endswith(line) for warning in warnings] == [True] * warns
