"""Gateways, nodes and the catalog fail while episodes run."""

import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from aenv_core.host.namespaces import entered_network
from tests.cluster.history import Episode, Witness, running_on
from tests.support.client import Client, output

TRAINERS = 4
pytestmark = pytest.mark.timeout(550)


@pytest.fixture(scope="module")
def cluster(open_cluster):
    settings = {"AENV_SNAPSHOTS__WAIT_FOR": "store", "AENV_SNAPSHOTS__COLLECT_SECONDS": "2"}
    with open_cluster(3, 2, settings) as cluster:
        yield cluster


def _settled_on(cluster, node, clients, *, stored):
    episode = Episode(clients)
    with cluster.only_on(node):
        episode.begin()
    episode.step()
    episode.snapshot()
    if stored:
        episode.store()
    return episode


def test_the_history_of_episodes_under_faults(cluster):
    clients = [Client(gateway) for gateway in cluster.gateways]
    dying, cut_off, healthy = cluster.nodes.values()
    victims, postgres = (dying, cut_off), cluster.site.postgres
    played, is_over = [], threading.Event()

    def train():
        while not is_over.is_set():
            played.append(episode := Episode(clients))
            episode.play()

    def let_more_finish():
        count = lambda: sum(episode.outcome == "finished" for episode in played)  # noqa: E731
        wanted = count() + 2
        cluster.wait_until(lambda: count() >= wanted or any(each.done() for each in trainers))

    with Witness(cluster.nodes.values()) as witness, ThreadPoolExecutor(TRAINERS) as threads:
        stored = [_settled_on(cluster, node, clients, stored=True) for node in victims]
        doomed = [_settled_on(cluster, node, clients, stored=False) for node in victims]
        bystander = _settled_on(cluster, healthy, clients, stored=False)
        trainers = [threads.submit(train) for _ in range(TRAINERS)]
        try:
            let_more_finish()
            cluster.gateways[0].kill()
            let_more_finish()
            cluster.start()

            dying.lose_power()
            cut_off.disconnect()
            cluster.wait_until(lambda: [cluster.states()[n.name] for n in victims] == ["lost"] * 2)
            for episode in stored:
                episode.resume()
                episode.step()
            with entered_network(cut_off.network.fd):  # it still takes the sandbox for its own
                assert Client(cut_off).post(stored[1], "connect").status_code == 503
            assert doomed[1].mark in running_on(cut_off)

            postgres.crash()
            time.sleep(1)
            postgres.start()
            let_more_finish()

            cut_off.reconnect()
            cluster.start()
            cluster.wait_until(lambda: set(cluster.states().values()) == {"ready"})
            let_more_finish()
        finally:
            is_over.set()
        for trainer in trainers:
            trainer.result()
        for node, episode in zip(victims, stored, strict=True):
            assert Client(node).post(episode, "connect").status_code == 404
        for episode in (*stored, bystander):
            episode.step()
        cluster.wait_until(lambda: doomed[1].mark not in running_on(cut_off))

    assert witness.doubles == []
    assert [witness.places[each.mark] for each in stored] == [
        [n.name, healthy.name] for n in victims
    ]
    assert witness.places[bystander.mark] == [healthy.name]
    for node, episode in zip(victims, doomed, strict=True):
        reply = cluster.call("GET", f"/sandboxes/{episode.sandbox_id}")
        assert (reply.status_code, f"lost with its node, {node.name}" in reply.text) == (404, True)
        record = cluster.call("GET", f"/aenv/v1/records/{episode.sandbox_id}").json()
        assert (record["ending"], record["fault"]) == ("node_lost", "platform")
    for episode in played:
        if episode.outcome != "finished":
            culprit = episode.outcome.partition("lost with its node, ")[2]
            assert culprit in (dying.name, cut_off.name), episode.outcome
    clients[0].kill_all()
    for episode in (*stored, *doomed, bystander, *played):
        for snapshot_id, state in episode.snapshots:
            copy = clients[1].create(snapshot_id)
            assert clients[0].ask(copy) == state
            copy.kill()
    for node in cluster.nodes.values():
        Client(node).expect_machines(0)
    lives = defaultdict(list)
    for event in cluster.call("GET", "/aenv/v1/events?after=0&limit=1000").json()["events"]:
        lives[event["sandboxID"]].append(event["type"].removeprefix("sandbox."))
    for episode in (*stored, *doomed, bystander):
        life = lives[episode.sandbox_id]
        assert (life[0], life[-1], life.count("ended")) == ("started", "ended", 1)


def test_without_the_catalog_known_sandboxes_work_and_none_expires(cluster):
    client, postgres = Client(cluster.gateways[0]), cluster.site.postgres
    sandbox, killed = client.create(), client.create()
    sandbox.set_timeout(4)
    postgres.crash()
    try:
        with ThreadPoolExecutor(1) as thread:
            killing = thread.submit(killed.kill)
            refused = client.http.post("/sandboxes", json={"templateID": "base"})
            assert (refused.status_code, "catalog" in refused.text) == (503, True)
            assert killing.result()
        time.sleep(12)  # past its timeout, and past the time in which a silent node is lost
        assert output(sandbox, "echo alive") == "alive"
    finally:
        postgres.start()
    sandbox.set_timeout(300)
    cluster.wait_until(lambda: client.listed() == {sandbox.sandbox_id})
    cluster.wait_until(lambda: set(cluster.states().values()) == {"ready"})
    assert output(sandbox, "echo alive") == "alive"
