"""Queries that share a commit fare as if each had its own."""

import pytest
from sqlalchemy import create_engine, event, text
from sqlalchemy.exc import IntegrityError

from aenv_core.catalog.group_commits import GroupCommits
from aenv_core.model.worker import ALONE


@pytest.fixture
def connection(tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/catalog.db")
    with engine.connect() as connection:
        with connection.begin():
            connection.execute(text("CREATE TABLE words (word TEXT PRIMARY KEY)"))
        yield connection
    engine.dispose()


def adding(*words, then=None):
    def query(connection):
        for word in words:
            connection.execute(text("INSERT INTO words VALUES (:word)"), {"word": word})
        if then:
            raise then
        return words

    return query


def committed(connection):
    with connection.engine.connect() as other:
        return set(other.scalars(text("SELECT word FROM words")))


def test_waiting_queries_are_committed_together(connection, monkeypatch):
    monkeypatch.setattr("aenv_core.catalog.group_commits._GROUP_SECONDS", 60)
    commits, group = [], GroupCommits(connection, ALONE)
    event.listen(connection, "commit", commits.append)
    first, *others = [group.add(adding(word)) for word in "abc"]
    assert group.finish(first) == ("a",)
    assert (committed(connection), len(commits)) == (set("abc"), 1)
    assert [group.finish(job) for job in others] == [("b",), ("c",)]


@pytest.mark.parametrize(
    ("failing", "kind"),
    [(adding("x", then=ValueError()), ValueError), (adding("x", "a"), IntegrityError)],
)
def test_a_failure_undoes_its_own_query_and_no_other(connection, failing, kind):
    group = GroupCommits(connection, ALONE)
    before, failed, after = map(group.add, [adding("a"), failing, adding("b")])
    with pytest.raises(kind):
        group.finish(failed)
    assert [group.finish(before), group.finish(after)] == [("a",), ("b",)]
    assert committed(connection) == {"a", "b"}


def test_a_query_whose_caller_has_left_is_not_run(connection):
    group = GroupCommits(connection, ALONE)
    left, waiting = group.add(adding("a")), group.add(adding("b"))
    left.is_wanted = False
    group.finish(waiting)
    assert committed(connection) == {"b"}
