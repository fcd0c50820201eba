"""Signing in with a stand-in for Discord, and what follows when someone leaves."""

import contextlib
from itertools import count
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.support.clients import generate, wait_until
from tests.support.discord import Discord
from tests.support.engine import Engine
from tests.support.sharing import serving
from tests.support.visitor import Visitor, alert_in

PATRON, REGULAR = "111", "222"
TIERS = {"patron": {"priority": 10}, "regular": {"priority": 50}}
numbers = count(1)


@pytest.fixture(scope="module")
def started():
    with contextlib.closing(Discord()) as discord, Engine() as engine:
        sign_in = discord.settings(tiers={int(PATRON): "patron", int(REGULAR): "regular"})
        with serving(engine, tiers=TIERS, sign_in=sign_in, auth_required=True, workers=2) as server:
            yield discord, server


@pytest.fixture
def ann(started):
    """Each test has an Ann of its own, who is signed in to Discord and is a regular there."""
    discord, server = started
    user_id = str(next(numbers))
    discord.visitor, discord.roles[user_id], discord.trouble = (user_id, "Ann"), [REGULAR], None
    server.sql("UPDATE identities SET check_at = 1e12")
    visitor = Visitor(server, f"10.9.0.{user_id}")
    return SimpleNamespace(id=user_id, discord=discord, server=server, visitor=visitor)


def signed_in(ann):
    assert ann.visitor.get("/login").url == f"{ann.server.url}/me"
    return ann.visitor.new_key()


def member_of(ann, key):
    return ann.server.get("/api/usage", key=key).json()["key"]


def check_now(ann, until):
    ann.server.sql("UPDATE identities SET check_at = 0 WHERE check_at < 1e12")
    wait_until(until, 15, interval=0.1)


def status_is(ann, key, status):
    return lambda: generate(ann.server, key=key).status == status


def test_the_first_role_that_matches_gives_the_tier_and_a_person_is_their_id(ann):
    ann.discord.roles[ann.id] = [REGULAR, PATRON]
    member = member_of(ann, signed_in(ann))

    ann.discord.visitor = (ann.id, "Annie")
    again = member_of(ann, signed_in(ann))
    ann.discord.visitor, ann.discord.roles["999"] = ("999", member["name"]), [REGULAR]
    namesake = member_of(ann, signed_in(ann))

    assert (member["tier"], member["origin"], again["member"]) == (
        "patron",
        "discord",
        member["member"],
    )
    assert (namesake["tier"], namesake["member"] == member["member"]) == ("regular", False)


@pytest.mark.parametrize(("roles", "reason"), [(None, "Discord server"), (["333"], "role")])
def test_others_are_refused_with_the_reason(ann, roles, reason):
    del ann.discord.roles[ann.id]
    ann.discord.roles |= {ann.id: roles} if roles else {}

    refusal = ann.visitor.get("/login")

    assert (refusal.status_code, reason in alert_in(refusal)) == (403, True)
    assert not ann.visitor.is_signed_in


def test_a_member_follows_their_roles_without_a_visit(ann):
    ann.discord.lifetime = (
        60  # So each check must first refresh the token, which spends the old one.
    )
    key = signed_in(ann)

    ann.discord.roles[ann.id] = [PATRON]
    check_now(ann, lambda: member_of(ann, key)["tier"] == "patron")
    del ann.discord.roles[ann.id]
    check_now(ann, status_is(ann, key, 403))
    assert not ann.visitor.is_signed_in
    ann.discord.roles[ann.id] = [PATRON]
    check_now(ann, status_is(ann, key, 200))

    assert ann.discord.checks.count(ann.id) == 4, "once at the sign-in, and once for each check"
    stored = ann.server.log() + str(ann.server.sql("SELECT * FROM identities"))
    assert not any(secret in stored for secret in ann.discord.issued)


@pytest.mark.parametrize(
    "trouble",
    [
        ({"message": "You are being rate limited.", "retry_after": 0.5}, 429, {"Retry-After": "1"}),
        ("Bad gateway", 502),
        ("<h1>Not found</h1>", 404),
    ],
    ids=["429", "502", "a proxy's 404"],
)
def test_a_provider_in_trouble_suspends_nobody(ann, trouble):
    key, warnings = signed_in(ann), ann.server.log().count("could not check")
    del ann.discord.roles[ann.id]
    ann.discord.trouble = trouble

    check_now(ann, lambda: ann.server.log().count("could not check") > warnings)

    assert generate(ann.server, key=key).status == 200
    assert "Try again" in alert_in(Visitor(ann.server).get("/login"))
    ann.server.redis().delete("llm:shared:provider-pause")


def test_whoever_withdraws_our_access_must_sign_in_again(ann):
    key = signed_in(ann)

    ann.discord.withdraw(ann.id)
    check_now(ann, status_is(ann, key, 403))

    assert ann.visitor.get("/login").ok
    assert generate(ann.server, key=key).status == 200


def test_an_admins_suspension_and_tier_outlast_a_new_sign_in(ann):
    key = signed_in(ann)
    ann.server.cli("member", "edit", key, "--tier", "patron")
    ann.server.cli("member", "suspend", key)

    assert "The admin has suspended it" in alert_in(ann.visitor.get("/login"))
    ann.server.cli("member", "restore", key)
    assert member_of(ann, key)["tier"] == "patron"


def link(visitor):
    page = visitor.send("/link").text.replace("&amp;", "&")
    return visitor.http.get(page.partition('primary" href="')[2].partition('"')[0])


def test_a_member_links_their_identity_and_nobody_elses(ann):
    old, other = ann.server.add_key(name="old hand"), ann.server.add_key()

    assert "linked to Discord as Ann" in link(ann.visitor.with_key(old)).text

    assert "<h1>old hand</h1>" in Visitor(ann.server).get("/login").text
    assert "another member" in alert_in(link(Visitor(ann.server).with_key(other)))


def test_an_account_that_was_linked_with_a_leaked_key_can_be_unlinked(ann):
    key = ann.server.add_key(name="robbed")
    link(ann.visitor.with_key(key))
    assert "can still sign in" in ann.server.cli("token", "rotate", "robbed").stderr

    ann.server.cli("member", "unlink", "robbed")

    assert not ann.visitor.is_signed_in
    assert "<h1>robbed</h1>" not in Visitor(ann.server).get("/login").text


def test_a_forged_or_reused_state_or_code_gets_a_clear_page(ann):
    def begun():
        there = ann.visitor.get("/login?next=https://elsewhere.example", allow_redirects=False)
        back = ann.visitor.http.get(there.headers["Location"], allow_redirects=False)
        query = parse_qs(urlsplit(back.headers["Location"]).query)
        return {name: value for name, (value,) in query.items()}

    def returning(visitor, query):
        return visitor.get("/login/callback", params=query, allow_redirects=False)

    query = begun()
    assert "another browser" in alert_in(returning(Visitor(ann.server), query))
    assert "another browser" in alert_in(returning(ann.visitor, query | {"state": "förged"}))
    assert "did not allow" in alert_in(returning(ann.visitor, query | {"code": None}))
    thief = Visitor(ann.server)
    thief.http.cookies = ann.visitor.http.cookies.copy()
    assert returning(ann.visitor, query).headers["Location"] == "/me"
    assert "used already" in alert_in(returning(thief, query))
    assert "did not accept" in alert_in(returning(ann.visitor, begun() | {"code": query["code"]}))
    assert not thief.is_signed_in
