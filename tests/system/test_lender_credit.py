"""What lending earns, and what a member gets from their own GPU."""

import json

import pytest

from tests.support.clients import begin, generate, wait_until
from tests.support.community import Community
from tests.support.engine import words
from tests.support.visitor import Visitor

pytestmark = pytest.mark.xdist_group("lender_credit")


@pytest.fixture(scope="module", params=["sqlite", "mariadb"])
def started(request, tmp_path_factory):
    is_mysql = request.param == "mariadb"
    config = {"mysql": request.getfixturevalue("mariadb").new_database()} if is_mysql else {}
    with Community(tmp_path_factory.mktemp("lend"), **config) as community:
        yield community


@pytest.fixture
def site(started, engine):
    """Only the lender serves, and each request costs ten tokens."""
    for each in (engine, started.own):
        each.reply(usage=(5, 5))
    started.drain_own()
    yield started
    started.reset()


def credit(site, key):
    site.settle()
    return site.usage(key)["credit"]


def test_credit_is_earned_shown_alike_everywhere_and_drawn_after_the_daily_tokens(site, engine):
    ann, bob = site.key(lender=True, daily_tokens=10), site.key(tier="member")
    lender = site.lend(ann, engine)
    for node in site.nodes * 2:
        assert generate(node, key=bob).status == 200

    assert credit(site, ann) == {"earned": 40, "spent": 0, "balance": 40}
    lender.says("Credit: 40 tokens left, of 40 earned.")
    assert "<b>40</b> tokens left, of 40" in Visitor(site.there).with_key(ann).get("/me").text
    member = site.usage(ann)["key"]["member"]
    assert site.admin.call("GET", f"/members/{member}")["credit"]["balance"] == 40

    lender.kill()
    site.wait_for_state("down")
    site.drain_own(False)
    statuses = [generate(site.nodes[at % 2], key=ann).status for at in range(3)]
    site.settle()
    site.redis.client.flushall()
    statuses += [generate(site.nodes[at % 2], key=ann).status for at in range(3)]

    assert statuses == [200] * 5 + [429]
    assert credit(site, ann) == {"earned": 40, "spent": 40, "balance": 0}


def test_nothing_is_earned_from_oneself_or_from_callers_with_no_budget(site, engine):
    ann = site.key(lender=True, daily_tokens=100)
    second = site.key(member=ann)
    site.lend(ann, engine)

    for key in (ann, second, site.key(lent=True), None):
        assert generate(site.there, key=key).status == 200

    assert credit(site, ann)["earned"] == 0
    assert site.usage(ann)["lent"]["requests"] == 2


def test_credit_that_is_spent_on_another_lender_earns_no_more_than_itself(
    site, engine, make_engine
):
    ann, bob = (site.key(lender=True, lent=True, daily_tokens=10) for _ in range(2))
    site.configure(lender_credit=3)
    (other := make_engine(model="other")).reply(usage=(5, 5))
    site.admin.call(
        "PATCH", f"/tokens/{site.usage(bob)['key']['id']}", {"models": ["other", "test-model"]}
    )
    site.lend(ann, engine)
    site.lend(bob, other)

    generate(site.there, key=bob, model="test-model")
    assert credit(site, ann)["earned"] == 30
    for _ in range(2):
        assert generate(site.there, key=ann, model="other").status == 200

    assert credit(site, bob)["earned"] == 30 + 10
    site.configure(lender_credit=None)


def test_each_backend_is_credited_with_what_it_wrote_and_the_row_names_both(site, engine):
    ann, bob = site.key(lender=True), site.key(tier="member")
    for each in (engine, site.own):
        each.reset()
    lender = site.lend(ann, engine)
    engine.hold(after=177, when="Hello")
    call = begin(site.there, "chat-stream", key=bob, max_tokens=200)
    while call.result.text != words(177):
        assert call.read()
    name = site.lent()[0]["name"]
    site.drain_own(False)

    lender.kill()

    row = site.there.row_of(result := call.finish())
    attempts = [it for it in json.loads(row["timeline"]) if "backend" in it]
    assert result.text == words(200)
    assert [(it["backend"], it["tokens"]) for it in attempts] == [(name, 177), ("own", 23)]
    assert credit(site, ann)["earned"] == row["prompt_tokens"] + 177
    by_backend = site.admin.call("GET", f"/usage?by=backend&key={row['token']}")["rows"]
    assert [it["response_tokens"] for it in by_backend] == [177, 23]


def test_ones_own_gpu_takes_tools_and_no_log_and_costs_no_quota(site, engine):
    ann = site.key(lender=True, daily_tokens=10, max_uses=1, no_log=True, lent=False)
    phone, bot = site.key(member=ann), site.key(member=ann, max_uses=5)
    site.drain_own(False)
    assert generate(site.there, key=ann).status == 200
    assert generate(site.there, key=ann).status == 403
    site.lend(ann, engine)
    call = {
        "index": 0,
        "id": "c",
        "type": "function",
        "function": {"name": "run", "arguments": "{}"},
    }
    engine.reply({"tool_calls": [call]}, when="Go on")
    tools = [{"type": "function", "function": {"name": "run"}}]

    long = generate(
        site.there, "chat", "Go on", padding=" " * 100_000, key=phone, tools=tools, max_tokens=9
    )

    assert [generate(node, key=ann).status for node in site.nodes] == [200, 200]
    assert long.body["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "run"
    assert generate(site.there, key=bot).status == 403
    assert sum(it == "Hello" for it in site.own.prompts) == 1
    site.settle()
    assert site.usage(ann)["used"] == {"uses": 1, "tokens_today": 10}


def test_a_lender_goes_ahead_of_others_on_their_own_gpu(site, engine):
    ann, first = site.key(lender=True, priority=900), site.key(tier="member", priority=1)
    site.lend(ann, engine, "--slots", 1)
    gate = engine.hold()
    calls = [begin(site.here, "kobold", "running", key=first)]
    gate.wait()
    for count, (prompt, key) in enumerate((("earlier", first), ("owner", ann)), 1):
        calls.append(begin(site.there, "kobold", prompt, key=key))
        site.here.wait_queue(queued=count)

    gate.release()

    assert [call.finish().status for call in calls] == [200] * 3
    assert engine.prompts == ["running", "owner", "earlier"]
    wait_until(lambda: site.usage(ann)["used"]["uses"] == 0)
