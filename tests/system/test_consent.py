"""A prompt goes to another member's GPU only if its sender has agreed."""

from types import SimpleNamespace

import pytest

from tests.support.clients import begin, generate, wait_until
from tests.support.engine import Engine, words
from tests.support.fleet import Admin, wait_a_keep_alive
from tests.support.lending import Lender, MockLender
from tests.support.sharing import serving

TIERS = {"open": {"lent": True}, "shy": {"lent": False}, "plain": {}}
READERS = "a lender can read the prompts that it serves"


@pytest.fixture(scope="module")
def site():
    with Engine() as own, serving(own.entry(name="own", concurrent_gens=1), tiers=TIERS) as server:
        admin = Admin(server)
        key = admin.call("POST", "/tokens", {"lender": True, "models": ["test-model", "theirs"]})
        yield SimpleNamespace(server=server, own=own, admin=admin, lender_key=key["token"])


@pytest.fixture
def lend(site, cleanup):
    def start(model):
        lender = MockLender(site.server, site.lender_key, {model: 4096})
        cleanup.callback(lender.close)
        lender.accepted()
        return lender

    return start


@pytest.mark.xdist_group("consent")
def test_a_lender_that_connects_does_not_get_a_waiting_prompt(site, lend):
    gate = site.own.hold(times=1)
    running = begin(site.server, ip="10.0.0.1")
    gate.wait()
    waiting = begin(site.server, "websocket", "A private note", ip="10.0.0.2")
    site.server.wait_queue(queued=1)

    lender = lend("test-model")
    assert generate(site.server, key=site.server.add_key(lent=True)).text == "lent"
    wait_a_keep_alive(waiting)
    gate.release()

    assert (running.finish().text, waiting.finish().text) == (words(5), words(5))
    assert "private" not in str(lender.frames)


@pytest.mark.xdist_group("consent")
def test_a_no_from_the_member_or_the_tier_beats_a_yes(site, lend):
    lend("theirs")
    cases = [
        ({}, 403),
        ({"tier": "plain"}, 403),
        ({"lent": True}, 200),
        ({"tier": "open"}, 200),
        ({"tier": "open", "lent": False}, 403),
        ({"tier": "shy", "lent": True}, 403),
        ({"tier": "open", "no_log": True}, 403),
    ]
    keys = [site.admin.call("POST", "/tokens", fields)["token"] for fields, _ in cases]

    results = [generate(site.server, prefix="/theirs", key=key) for key in keys]

    assert [it.status for it in results] == [status for _, status in cases]
    assert "You can agree to that on your page" in results[0].error
    assert generate(site.server, prefix="/theirs", key=site.lender_key).text == "lent"


@pytest.mark.xdist_group("consent")
@pytest.mark.parametrize("agrees", [False, True])
def test_a_newcomer_decides_on_joining(site, lend, agrees):
    lend("theirs")
    code = site.admin.call("POST", "/invites", {})["code"]
    form = site.server.get(f"/join/{code}").text

    key = site.server.post("/api/join", {"code": code, "lent": agrees}).json()["key"]

    assert READERS in form and '<input type="checkbox" name="lent">' in form
    assert generate(site.server, prefix="/theirs", key=key).status == (200 if agrees else 403)


def test_a_lender_with_nobody_to_serve_is_told_and_so_is_the_admin(server, cleanup, tmp_path):
    assert READERS not in server.get("/").text
    admin, key = Admin(server), server.add_key(lender=True)
    assert READERS in server.get("/").text

    lender = Lender(tmp_path, server, key, cleanup.enter_context(Engine()))
    cleanup.callback(lender.close)

    def notices():
        return [it["notice"] for it in admin.call("GET", "/backends")["backends"] if it["notice"]]

    lender.says("has nobody to serve")
    assert "has nobody to serve" in server.log() and "--lent" in notices()[0]
    server.add_key(lent=True)
    wait_until(lambda: not notices())
