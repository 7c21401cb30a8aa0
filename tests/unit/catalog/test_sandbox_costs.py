"""A query's cost, as SQLite counts its own steps, must not grow with the number of sandboxes."""

from aenv_core.catalog import listed_columns, listing, quotas, tokens
from aenv_core.catalog.sqlite import open_catalog
from aenv_core.model.sandbox import SandboxFilter, SandboxPage, SandboxState
from tests.support import stored_sandboxes as stored
from tests.support.stored_sandboxes import OWNER, a_row, in_state


def steps(db, query, *arguments):
    counted, driver = [], db.connection.driver_connection
    driver.set_progress_handler(lambda: counted.append(1), 1)
    try:
        query(db, *arguments)
    finally:
        driver.set_progress_handler(None, 1)
    return len(counted)


def costs(db, rows):
    middle = rows[len(rows) // 2].sandbox
    deep = SandboxPage(10, (middle.started_at, middle.id))
    filters = {
        "all": SandboxFilter(),
        "paused": SandboxFilter((SandboxState.PAUSED,)),
        "a run": SandboxFilter(labels={"run": "r"}),
        "a run's paused": SandboxFilter((SandboxState.PAUSED,), {"run": "r"}),
        "a trial": SandboxFilter(labels={"run": "r", "trial": "7"}),
    }
    found = {
        (name, page): steps(db, listing.search, OWNER, wanted, chosen, {middle.id})
        for name, wanted in filters.items()
        for page, chosen in (("first", SandboxPage(10)), ("deep", deep))
    }
    return found | {
        "use": steps(db, quotas.use_of, OWNER),
        "count": steps(db, listing.count, OWNER, SandboxFilter(), {middle.id}),
        "filling": steps(db, listed_columns.fill_some),
        "tokens": steps(db, tokens.newest, None, 10, ()),
    }


async def test_no_cost_grows_with_the_number_of_sandboxes(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "_COMMON_LABEL_ROWS", 50)
    rows = [a_row(labels={"run": "r", "trial": str(number)}) for number in range(600)]
    rows[:12] = [in_state(row, "paused") for row in rows[:12]]
    async with open_catalog(tmp_path / "catalog.db") as catalog:
        await catalog.run(stored.add_snapshot)
        await catalog.run(stored.add_all, rows[:60])
        few = await catalog.run(costs, rows[:60])
        await catalog.run(stored.add_all, rows[60:])
        many = await catalog.run(costs, rows)
    assert {name: (few[name], cost) for name, cost in many.items() if cost > 1.2 * few[name]} == {}
