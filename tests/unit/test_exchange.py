"""The store client against torch's own server, and what is read from the store."""

import json
import random
import threading
import time
import zlib

import pytest
from support.jobs import wait_until
from support.records import BARRIER, NOW, found, world
from support.versions import TORCH

from ddpguard._diagnose import engine
from ddpguard._model import view
from ddpguard._monitor.cluster import summary
from ddpguard._monitor.cluster.follower import Follower
from ddpguard._monitor.cluster.leader import Leader
from ddpguard._monitor.cluster.link import Address, Message
from ddpguard._monitor.cluster.peer import Peer
from ddpguard._monitor.cluster.store import MOST_BYTES, Store


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("RES_OPTIONS", "attempts:0")
    from torch.distributed import TCPStore

    return TCPStore("127.0.0.1", 0, 1, True)


HEAD = bytes([summary.FORMAT])


def test_the_client_speaks_the_servers_protocol(server):
    store = Store("127.0.0.1", server.port, TORCH, 60)
    before = server.num_keys()
    store.set("/a", b"\0one")
    assert (store.add("/n", 2), store.add("/n", 3)) == (2, 5)
    server.set("b", "two")
    server.set("big", "x" * (MOST_BYTES + 1))
    assert server.get("a") == b"\0one"
    assert store.get(["/b", "/absent", "/big", *["/a"] * 300]) == [
        b"two",
        None,
        None,
        *[b"\0one"] * 300,
    ]
    threading.Timer(0.05, server.set, ("later", "1")).start()
    store.wait("/later")
    store.delete(["/a", "/b", "/big", "/n", "/later", "/absent"])
    assert server.num_keys() == before
    store.close()


def ranks():
    made = [rank.sets_up(phase="ready").call() for rank in world(3)]
    made[0].waits(), made[1].waits(), made[2].waits(BARRIER).raises()
    return made


def sealed(version=1):
    return summary.encode_value(summary.Summary(version, NOW, summary.pack(ranks(), True)))


def test_a_summary_gives_the_same_verdict_whatever_the_senders_clock():
    peer = Peer()
    assert peer.hear(summary.decode_value(summary.Summary, sealed()), now=5 * NOW)
    assert found(peer.ranks) == found(ranks()) == [("error", "collective-mismatch", [2])]
    assert peer.ranks[0].since(peer.ranks[0].calls[-1].at) == pytest.approx(5)
    assert peer.ranks[2].status.uncaught.at == pytest.approx(5 * NOW - 4)
    assert not peer.hear(summary.decode_value(summary.Summary, sealed()), now=6 * NOW)


@pytest.fixture
def links(server):
    """For ranks 0 and 1, and for rank 2. Neither has started."""
    address = Address("127.0.0.1", server.port, TORCH)
    leader, follower = Leader(address, 3), Follower(address, 2)
    leader.add_to(view.job_of(ranks()[:2]), leader.started_at)
    follower.publish(summary.Summary(1, NOW, summary.pack(ranks()[2:], True), asking=True), False)
    return leader, follower


def test_hosts_get_time_to_sign_in_from_the_end_of_a_long_set_up(links):
    leader, follower = links
    ready = follower.started_at + 600
    follower.problem, follower.is_store_gone = "the store is gone", True
    assert not follower.is_signing_in(ready) and leader.all_have_heard(ready)
    leader.note_set_up(ready), follower.note_set_up(ready)
    assert follower.is_signing_in(ready + 4) and not leader.all_have_heard(ready + 9)
    # The other host runs without the guard.
    assert not follower.is_signing_in(ready + 6) and leader.all_have_heard(ready + 11)


def test_the_leader_waits_neither_for_a_host_that_has_heard_nor_for_one_that_has_left(links):
    leader, follower = links
    now = time.monotonic()  # it stands still, so that no wait ends by running out
    leader.note_set_up(now)
    leader.send(Message())
    leader.start(), follower.start()
    try:
        wait_until(lambda: leader.all_have_heard(now), "the follower to hear")
        assert follower.heard == 1
        follower.close(60)
        leader.send(Message())
        wait_until(lambda: leader.all_have_heard(now), "the leader to see it leave")
        assert (follower.heard, leader.lead.messages) == (1, 2)
    finally:
        leader.close(), follower.close()


@pytest.mark.parametrize(
    "data",
    [
        b"",
        HEAD + b"junk",
        bytes([summary.FORMAT + 1]) + sealed()[1:],
        sealed()[:-9],
        HEAD + zlib.compress(b"[" * 10**5),
        HEAD + zlib.compress(b" " * (40 << 20)),
    ],
    ids=["empty", "junk", "newer", "cut", "deep", "bomb"],
)
def test_malformed_data_is_refused(data):
    assert summary.decode_value(summary.Summary, data) is None


def test_wrong_values_in_a_well_formed_summary_never_crash_the_reader():
    rng, text, accepted = random.Random(0), zlib.decompress(sealed()[1:]), 0
    for _ in range(1500):
        whole = json.loads(text)
        holder, key = whole["packed"], "ranks"
        while isinstance(holder[key], list) and holder[key] and rng.random() < 0.9:
            holder, key = holder[key], rng.randrange(len(holder[key]))
        holder[key] = rng.choice([None, -1, 0, 2, 10**30, "x", [], {}, 1.5, float("nan")])
        peer, data = Peer(), HEAD + zlib.compress(json.dumps(whole).encode())
        if peer.hear(summary.decode_value(summary.Summary, data), NOW):
            engine.diagnose(view.job_of(peer.ranks))
            accepted += 1
    assert 0 < accepted < 1500


def test_a_slow_store_is_not_gone_whatever_its_host_is_called():
    follower = Follower(Address("dragonet", 1, TORCH), 1)
    follower.problem = "the store at dragonet:1 does not answer"
    assert follower.is_signing_in(follower.started_at)
