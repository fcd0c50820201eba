"""A paid API takes what our own backends cannot, within its budget."""

import time
from types import SimpleNamespace

import pytest

from tests.support.clients import begin, generate, in_parallel, row_of, wait_until
from tests.support.engine import Engine, faults, words
from tests.support.fleet import Admin, address
from tests.support.sharing import serving

# Not the whole file's: the budget's tests have servers of their own, and one needs MariaDB.
shared = pytest.mark.xdist_group("overflow")

AFTER = 0.5
TIERS = {
    "thrifty": {"overflow": False},
    "shy": {"lent": False},
    "paying": {"lent": False, "overflow": True},
}


def paying(engine, **keys):
    return engine.entry(
        **{"name": "paid", "serve_as": "test-model", "overflow_after": AFTER} | keys
    )


@pytest.fixture(scope="module")
def site():
    with Engine(context=1000) as own, Engine(model="theirs") as paid, Engine() as webhook:
        webhook.routes["POST", "/hook"] = lambda *_: {}
        cluster = (
            paying(paid, name="spare", serve_as="spare", backend_url=f"{paid.url}/v1"),
            paying(paid, concurrent_gens=64),
            own.entry(name="own", concurrent_gens=1),
        )
        with serving(*cluster, tiers=TIERS, alert_webhook_url=f"{webhook.url}/hook") as server:
            admin = Admin(server)
            yield SimpleNamespace(server=server, own=own, paid=paid, admin=admin, webhook=webhook)


@pytest.fixture
def server(site):
    site.own.reset()
    site.paid.reset()
    drain_own(site, False)
    return site.server


def drain_own(site, drained=True):
    site.admin.call("PATCH", "/backends/own", {"drained": drained})


@shared
def test_it_is_published_only_under_serve_as_and_moves_neither_default_nor_context(server):
    listed = {it["id"] for it in server.get("/v1/models").json()["data"]}

    assert listed == {"test-model", "spare"}
    assert server.stats()["default_model"] == "test-model"
    assert server.stats()["models"]["test-model"]["paid"]
    assert server.get("/api/v1/config/max_context_length").json() == {"value": 1000}


@shared
def test_it_sees_no_prompt_while_ours_keeps_up(site, server):
    for number in range(8):
        assert generate(server, "chat", "word " * 300, ip=address(number)).text == words(5)
        assert server.post("/extra/tokencount", {"prompt": f"word {number}"}).ok

    assert not any(b"word" in it.raw for it in site.paid.requests)


@shared
def test_it_sees_no_prompt_that_ours_refuses(site, server):
    assert "context holds 1000" in generate(server, "chat", "word " * 2000).error

    site.own.fail(faults.Status(400, message="This exceeds the available context."))
    assert generate(server, "chat", "word").status == 400
    assert not site.paid.generations


@shared
def test_it_takes_a_request_that_has_waited_and_usage_and_alerts_show_that(site, server):
    gate = site.own.hold()
    first = begin(server, ip=address(1))
    gate.wait()
    sent = time.monotonic()

    second = generate(server, "chat", ip=address(2))

    assert (second.text, second.body["model"]) == (words(5), "test-model")
    assert site.paid.last.request.time - sent >= AFTER
    assert site.paid.last.body["model"] == "theirs"
    assert row_of(server, second)["backend_url"] == site.paid.url
    gate.release()
    assert first.finish().text == words(5)
    assert "paid" in server.cli("usage", "--by", "backend").stdout
    site.admin.wait_for("paid", tokens_today=second.usage["total_tokens"])
    wait_until(lambda: any(b"paid is taking requests" in it.raw for it in site.webhook.requests))


@shared
def test_it_continues_a_reply_that_ours_broke_off(site, server):
    site.own.fail(faults.Die(after=2), times=1)

    assert generate(server, "completions-stream").text == words(5)
    assert site.paid.last.prompt.endswith(words(2))


@shared
@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({}, 200),
        ({"tier": "paying"}, 200),
        ({"tier": "thrifty"}, 503),
        ({"tier": "shy"}, 503),
        ({"no_log": True}, 503),
    ],
    ids=repr,
)
def test_with_nothing_else_up_it_serves_those_who_may_use_it(site, server, fields, status):
    key = site.admin.call("POST", "/tokens", fields)["token"]
    drain_own(site)

    assert generate(server, key=key).status == status
    server.post("/extra/tokencount", {"prompt": "Hello"}, key=key)

    assert sum(b"Hello" in it.raw for it in site.paid.requests) == (status == 200)


def test_the_budget_holds_across_nodes_and_a_restart(make_server, engine, real_redis, storage):
    budget = 2000
    entry = paying(engine, overflow_after=1000, overflow_daily_tokens=budget, concurrent_gens=32)
    nodes = [make_server(entry, redis_url=real_redis.url, **storage) for _ in range(2)]

    def spend(number):
        return generate(nodes[number % 2], "completions", max_tokens=100, ip=address(number))

    def taken():
        return sum(it.usage()["total_tokens"] for it in engine.generations)

    def has_spent_all():
        """A node may refuse for a moment, until it hears that what was set aside is free again."""
        results.append(spend(len(results)))
        return taken() > budget - 130

    results = in_parallel(spend, range(30))
    wait_until(has_spent_all, interval=0.2)
    wait_until(lambda: nodes[0].sql("SELECT tokens FROM overflow_days") == [{"tokens": taken()}])
    nodes[1].kill()
    nodes[0].kill()
    real_redis.restart()

    assert "has spent its budget" in generate(nodes[0].start(), max_tokens=100).error
    assert {it.status for it in results} <= {200, 503}
    assert taken() <= budget


def test_the_last_reply_is_shortened_to_what_is_left(make_server, engine):
    server = make_server(paying(engine, overflow_daily_tokens=500))

    result = generate(server, "completions", max_tokens=1000)

    assert result.finish_reason == "length"
    assert 400 < result.usage["total_tokens"] <= 500


def test_a_prompt_far_over_our_estimate_does_not_overshoot_the_budget(make_server, engine):
    server, prompt = make_server(paying(engine, overflow_daily_tokens=1500)), "a" * 1000
    engine.reply("Yes", usage=(1000, 1))

    statuses = [generate(server, "completions", prompt).status for _ in range(2)]

    assert statuses == [200, 503]
    assert server.sql("SELECT tokens FROM overflow_days") == [{"tokens": 1001}]
