"""A new lender's small share, and what becomes of one whose replies are wrong."""

import pytest

from tests.support.clients import APIS, begin, generate, wait_until
from tests.support.community import Community
from tests.support.engine import words
from tests.support.engine.wire import Listener
from tests.support.fleet import address
from tests.system.test_alerts import Webhook

pytestmark = pytest.mark.xdist_group("lender_checks")


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    webhook = Webhook()
    config = {"probe_interval": 0.2, "alert_webhook_url": webhook.url}
    with Community(tmp_path_factory.mktemp("lend"), **config) as community:
        community.callback(Listener(webhook.port, webhook.handle).stop)
        community.webhook = webhook
        yield community


@pytest.fixture
def site(started):
    yield started
    started.reset()


def members_ask(site, count, **options):
    return [
        generate(site.nodes[at % 2], APIS[at % len(APIS)], f"Hello {at}", ip=address(at), **options)
        for at in range(count)
    ]


def served(engine):
    return sum("Hello" in prompt for prompt in engine.prompts)


@pytest.mark.parametrize("pieces", [[""], ["!!!!"], ["!"] * 5, ["\n", " "]], ids=repr)
def test_no_member_gets_an_empty_or_degenerate_reply_and_nothing_is_earned(site, engine, pieces):
    ann, bob = site.key(lender=True), site.key(tier="member")
    engine.reply(*pieces, when="Hello")  # It would pass every check.
    site.own.pace(first_delay=0.02)
    site.lend(ann, engine)

    results = members_ask(site, 30, key=bob)

    assert {result.text for result in results} == {words(5)}
    assert 1 <= served(engine) <= 6
    site.settle()
    assert site.usage(ann)["credit"]["earned"] == 0


def test_a_reply_that_degenerates_goes_on_elsewhere_from_its_last_sound_token(site, engine):
    site.drain_own()
    site.lend(site.key(lender=True), engine)
    engine.reply(" w0", " w1", *[" w1"] * 60, when="Hello")
    gate = engine.hold(after=2, when="Hello")
    call = begin(site.there, "kobold-sse", max_tokens=70)
    gate.wait()
    site.drain_own(False)

    gate.release()

    assert call.finish().text == words(70)


def test_a_new_lender_gets_a_small_share_until_it_has_shown_itself(site, engine):
    site.own.pace(first_delay=0.1, when="Hello")
    site.lend(site.key(lender=True), engine)

    members_ask(site, 18)
    assert 1 <= served(engine) <= 4 and site.lent()[0]["on_probation"]

    site.drain_own()
    members_ask(site, 10)
    site.drain_own(False)
    wait_until(lambda: not site.lent()[0]["on_probation"], 20, interval=0.1)
    wait_until(lambda: "is_proven" in site.redis.client.hget("llm:backends", site.lent()[0]["id"]))
    before = served(engine)
    members_ask(site, 10)
    assert served(engine) - before >= 8


def test_a_crawling_reply_moves(site, engine):
    site.drain_own()
    site.lend(site.key(lender=True), engine)
    engine.pace(delay=7, when="Hello")
    call = begin(site.there, "chat-stream", max_tokens=20)
    wait_until(lambda: served(engine))
    site.drain_own(False)

    result = call.finish()

    assert result.text == words(20)
    assert "writes too slowly" in site.there.row_of(result)["timeline"]


def test_another_model_is_set_aside_is_told_why_forfeits_and_earns_its_way_back(site, engine):
    ann, bob = site.key(lender=True, name="@ann"), site.key(tier="member")
    engine.reply(" Once", " upon", " a", " time")
    site.drain_own()
    lender = site.lend(ann, engine)
    members_ask(site, 2, key=bob)
    site.settle()
    assert site.usage(ann)["credit"]["balance"] > 0

    site.drain_own(False)

    lender.says("Your GPU is set aside, since its replies differ from those of the server's own")
    assert {result.text for result in members_ask(site, 12)} == {words(5)}
    wait_until(lambda: site.usage(ann)["credit"]["balance"] == 0)
    wait_until(lambda: "lent by (at)ann, is set aside" in str(site.webhook.heard()))
    engine.reset()
    site.wait_for_state("up")
    lender.says("Lending", times=2)


def test_a_broken_lender_is_set_aside_even_with_nothing_to_compare_it_with(site, engine):
    site.drain_own()
    engine.reply("!!!!")
    lender = site.lend(site.key(lender=True), engine)

    assert generate(site.there).text == "!!!!"

    lender.says("set aside, since it repeats one token over and over")
    assert "has failed a check" in generate(site.there).shown


def test_a_member_cannot_get_an_honest_lender_set_aside(site, engine):
    site.drain_own()
    engine.reply("", when="Hello")
    site.lend(site.key(lender=True), engine)
    passed = site.here.log().count("has passed a check")

    assert [(it.text, it.complete) for it in members_ask(site, 3)] == [("", True)] * 3

    wait_until(lambda: site.here.log().count("has passed a check") > passed)
    assert site.lent()[0]["state"] == "up"
