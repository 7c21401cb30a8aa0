import asyncio
from pathlib import PurePosixPath

import pytest

from aenv_core.flights import Flights
from aenv_core.model.errors import InvalidRequestError
from aenv_core.templates.copying import plan_copy
from aenv_core.templates.variables import expand


@pytest.mark.parametrize(
    ("text", "expanded"),
    [
        ("/opt:$A:${A}x:$MISSING.", "/opt:a:ax:."),
        ("${EMPTY:-d} ${EMPTY-d} ${MISSING-d} ${A:-d}", "d  d a"),
        ("${A:+:${A}} ${EMPTY:+x} ${EMPTY+x}", ":a  x"),
        (r"\$A $ $1 $(id) `id` \n", r"$A $ $1 $(id) `id` \n"),
        ("$NESTED", "$A"),
    ],
)
def test_variables_expand_as_in_a_dockerfile(text, expanded):
    assert expand(text, {"A": "a", "EMPTY": "", "NESTED": "$A"}) == expanded


def plan(names, source, into_folder=False):
    is_folder = {PurePosixPath(name): name.endswith("/") for name in names.split()}
    return sorted(plan_copy(is_folder, source, "/to", into_folder).values())


def test_a_file_takes_the_name_unless_that_is_a_folder():
    assert plan("in/a", "in/a") == ["/to"]
    assert plan("in/a", "./in/a", into_folder=True) == ["/to/a"]


def test_a_folder_gives_its_contents():
    assert plan("in/ in/a in/sub/ in/sub/b", "in/") == ["/to", "/to/a", "/to/sub", "/to/sub/b"]
    assert plan("./ a sub/b", ".") == ["/to", "/to/a", "/to/sub/b"]


def test_a_glob_gives_each_match():
    assert plan("in/a.py in/b.py", "in/*.py") == ["/to/a.py", "/to/b.py"]
    assert plan("a sub/ sub/b", "*") == ["/to", "/to/a", "/to/b"]
    assert plan("[odd]/ [odd]/a", "[odd]") == ["/to", "/to/a"]


def test_no_match_is_an_error():
    with pytest.raises(InvalidRequestError, match="nothing that matches 'b'"):
        plan("a", "b")


async def test_latecomers_share_a_failure_and_take_over_from_a_caller_that_leaves():
    flights, runs = Flights(), []

    async def work():
        runs.append(len(runs))
        await asyncio.sleep(0.05)
        raise InvalidRequestError(f"run {len(runs)}")

    first, *others = (asyncio.create_task(flights.join("key", work)) for _ in range(3))
    await asyncio.sleep(0.01)
    first.cancel()
    errors = await asyncio.gather(*others, return_exceptions=True)
    assert [str(error) for error in errors] == ["run 2", "run 2"]
    assert "key" not in flights
