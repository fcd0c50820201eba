"""Kobold's check and abort, whichever process or node takes the call."""

import contextlib

import pytest

from tests.support.clients import begin, row_of, wait_until
from tests.support.engine import Engine, words
from tests.support.services import Redis
from tests.support.sharing import serving

pytestmark = pytest.mark.xdist_group("genkeys")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two nodes, the first with two workers, that share an engine with two slots."""
    folder = tmp_path_factory.mktemp("genkeys")
    with contextlib.ExitStack() as stack:
        engine, redis = stack.enter_context(Engine()), Redis(folder)
        stack.callback(redis.kill)
        config = {"redis_url": redis.start().url, "database_path": folder / "shared.db"}
        nodes = [
            stack.enter_context(serving(engine, concurrent_gens=2, workers=workers, **config))
            for workers in (2, 1)
        ]
        yield engine, *nodes


@pytest.fixture
def engine(cluster):
    cluster[0].reset()
    yield cluster[0]
    cluster[1].wait_idle()


@pytest.fixture
def server(cluster):
    return cluster[1]


@pytest.fixture
def other_node(cluster):
    return cluster[2]


def check(server, genkey="KCPP1", **caller):
    answer = server.post("/api/extra/generate/check", {"genkey": genkey}, **caller)
    return answer.json()["results"][0]["text"]


def abort(server, genkey="KCPP1", **caller):
    answer = server.post("/api/extra/abort", {"genkey": genkey}, **caller).json()
    assert answer["success"]
    return answer["done"]


@pytest.mark.parametrize("api", ["kobold", "kobold-sse"])
def test_any_process_shows_the_text_so_far_and_stops_it(server, other_node, engine, api):
    engine.hold(after=3)
    for owner, stranger in ((server, other_node), (other_node, server)):
        call = begin(owner, api, genkey="KCPP1")
        wait_until(lambda: check(other_node) == words(3))
        assert server.on_every_worker(lambda: check(server) == words(3))

        assert abort(stranger)

        result = call.finish()
        assert (result.status, result.text, result.complete) == (200, words(3), True)
        assert row_of(owner, result)["outcome"] == "cancelled"
        assert check(stranger) == ""
    wait_until(lambda: len(engine.cancelled) == 2)


def test_a_waiting_request_is_aborted_before_it_reaches_the_engine(server, other_node, engine):
    gate = engine.hold()
    with begin(server), begin(server):
        gate.wait(2)
        waiting = begin(server, prompt="never", genkey="KCPP1")
        server.wait_queue(queued=1)

        assert (check(other_node), abort(other_node)) == ("", True)

        assert (waiting.finish().status, waiting.result.text) == (200, "")
    assert "never" not in engine.prompts


def test_nobody_reads_or_stops_anothers_generation(server, other_node, engine):
    owner = {"ip": "10.0.2.1", "key": server.add_key()}
    other_node.wait_for_key(owner["key"])
    gate = engine.hold(after=2)
    call = begin(server, genkey="KCPP1", **owner)
    wait_until(lambda: check(other_node, **owner) == words(2))

    for stranger in (owner | {"ip": "10.0.2.2"}, owner | {"key": None}, {}):
        for node in (server, other_node):
            assert (check(node, **stranger), abort(node, **stranger)) == ("", False)

    gate.release()
    assert call.finish().text == words(5)


def test_two_callers_may_use_one_genkey(server, other_node, engine):
    engine.reply("Hers", " alone", when="hers")
    gate = engine.hold(after=1)
    hers = begin(server, prompt="hers", genkey="KCPP1", ip="10.0.2.1")
    his = begin(server, prompt="his", genkey="KCPP1", ip="10.0.2.2")
    wait_until(lambda: check(other_node, ip="10.0.2.1") == "Hers")
    wait_until(lambda: check(other_node, ip="10.0.2.2") == words(1))

    abort(other_node, ip="10.0.2.2")
    assert his.finish().text == words(1)
    gate.release()

    assert hers.finish().text == "Hers alone"


def test_an_abort_with_no_genkey_succeeds_and_stops_nothing(server, engine):
    gate = engine.hold(after=1)
    calls = [begin(server, ip="10.0.2.1"), begin(server, genkey="KCPP1")]
    gate.wait(2)

    for body in (None, {}, {"genkey": ""}, {"genkey": None}):
        for ip in (None, "10.0.2.1"):
            answer = server.post("/api/extra/abort", body, ip=ip).json()
            assert answer == {"success": True, "done": False}

    gate.release()
    assert [call.finish().text for call in calls] == [words(5)] * 2


def test_nothing_of_a_genkey_stays_in_redis(server, other_node, engine):
    def keys():
        """But for the turns at periodic duties, which come and go by the clock."""
        return {key for key in client.keys("*") if ":duty:" not in key}

    def keys_after_an_abort(genkey):
        engine.hold(after=1, times=1)
        call = begin(server, genkey=genkey)
        wait_until(lambda: check(other_node, genkey))
        abort(other_node, genkey)
        call.finish()
        server.wait_idle()
        return keys()

    client = server.redis()
    usual = keys_after_an_abort("KCPP1")
    keys_after_an_abort("KCPP2")

    wait_until(lambda: keys() <= usual, what=lambda: f"Redis to drop {keys() - usual}")
