"""Members with several keys, and their own page, on two nodes and both databases."""

import contextlib
import json
from itertools import count
from types import SimpleNamespace

import pytest

from tests.support.admin import admin_of
from tests.support.clients import begin, generate, wait_until
from tests.support.engine import Engine
from tests.support.services import Redis
from tests.support.sharing import serving
from tests.support.visitor import Visitor, alert_in, secret_in

pytestmark = pytest.mark.xdist_group("mariadb")
numbers = count(1)


@pytest.fixture(scope="module", params=["sqlite", "mariadb"])
def started(request, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        redis = Redis(folder := tmp_path_factory.mktemp("members"))
        stack.callback(redis.kill)
        config = {"redis_url": redis.start().url, "tiers": {"guest": {"daily_tokens": 5000}}}
        if request.param == "sqlite":
            config["database_path"] = folder / "shared.db"
        else:
            config["mysql"] = request.getfixturevalue("mariadb").new_database()
        engines = [stack.enter_context(Engine(model=name)) for name in ("test-model", "other")]
        here, there = (
            stack.enter_context(serving(*engines, default_model="test-model", **config))
            for _ in "12"
        )
        admin = admin_of(here, here.add_key(admin=True))
        yield SimpleNamespace(here=here, there=there, engine=engines[0], admin=admin)


@pytest.fixture
def nodes(started):
    started.engine.reset()
    started.name = f"member{(number := next(numbers))}"
    started.visitor = lambda: Visitor(started.there, f"10.9.0.{number}")
    return started


def issue(nodes, **fields):
    fields = fields if "member" in fields else {"name": nodes.name} | fields
    return nodes.admin("POST", "/tokens", fields, 201)


def test_a_members_keys_share_one_quota_and_one_cache(nodes):
    first = nodes.here.add_key(name=nodes.name, max_uses=3)
    second = nodes.here.add_key(member=nodes.name.upper(), name="phone")

    answers = [
        generate(node, "chat", key=key)
        for node in (nodes.here, nodes.there)
        for key in (first, second)
    ]

    assert [answer.status for answer in answers] == [200, 200, 200, 403]
    assert len({it.body["cache_salt"] for it in nodes.engine.generations}) == 1
    for answer in answers:
        nodes.here.row_of(answer)
    listed = json.loads(nodes.here.cli("member", "list", "--format", "json").stdout)
    assert [(it["keys"], it["uses"]) for it in listed if it["name"] == nodes.name] == [(2, 3)]
    by_key, by_member = (
        nodes.admin("GET", f"/usage?member={nodes.name}&by={by}")["rows"]
        for by in ("key", "member")
    )
    assert {it["name"]: it["requests"] for it in by_key} == {
        nodes.name: 2,
        f"{nodes.name} (phone)": 1,
    }
    assert [(it["member_name"], it["requests"]) for it in by_member] == [(nodes.name, 3)]
    assert len(nodes.admin("GET", f"/requests?member={nodes.name}")["requests"]) == 4

    nodes.here.redis().flushdb()
    wait_until(lambda: generate(nodes.there, key=second).status == 403, 20)
    nodes.here.cli("member", "edit", nodes.name, "--max-uses", "4")
    assert generate(nodes.there, key=second).status == 200


def test_a_keys_own_limits_only_tighten_its_members(nodes):
    first = issue(nodes, max_uses=3, priority=50)["token"]
    tight = issue(nodes, member=nodes.name, max_uses=1, models=["other"])["token"]
    loose = issue(nodes, member=nodes.name, max_uses=99, priority=1)["token"]

    assert generate(nodes.here, "chat", key=tight, model="test-model").status == 403
    statuses = [generate(nodes.here, "chat", key=tight, model="other").status for _ in "12"]
    statuses += [generate(nodes.there, key=key).status for key in (first, loose, loose)]

    assert statuses == [200, 403, 200, 200, 403]
    usage = nodes.here.get("/api/usage", key=loose).json()
    assert (usage["key"]["priority"], usage["used"]["uses"], usage["remaining"]["uses"]) == (
        50,
        1,
        0,
    )


def test_a_suspension_ends_every_key_request_and_sign_in_at_once(nodes):
    keys = [issue(nodes)["token"], issue(nodes, member=nodes.name)["token"]]
    visitor = nodes.visitor().with_key(keys[0])
    link = nodes.admin("POST", f"/members/{nodes.name}/link", status=201)["link"]
    gate = nodes.engine.hold()
    call = begin(nodes.there, "chat", key=keys[1])
    gate.wait()

    nodes.here.cli("member", "suspend", nodes.name)

    assert "suspended" in call.finish().error
    gate.release()
    assert [generate(nodes.there, key=key).status for key in keys] == [403, 403]
    assert "suspended" in alert_in(visitor.post("/login", key=keys[1]))
    nodes.here.cli("member", "restore", nodes.name)
    assert [generate(nodes.there, key=key).status for key in keys] == [200, 200]
    assert not visitor.is_signed_in
    assert visitor.http.post(link).status_code == 404


def test_an_invite_knows_its_members_and_can_suspend_them(nodes):
    leaked, other = (nodes.admin("POST", "/invites", {"uses": 5}, 201) for _ in "12")
    keys = [
        nodes.there.post("/api/join", {"code": invite["code"], "name": "Zoë"}).json()["key"]
        for invite in (leaked, leaked, other)
    ]
    keys.append(nodes.visitor().with_key(keys[0]).new_key())

    nodes.here.cli("invite", "revoke", leaked["code"], "--suspend-members")

    assert [generate(nodes.there, key=key).status for key in keys] == [403, 403, 200, 403]
    for search, names in (
        ("ZOE suspended", ["Zoë", "Zoë-2"]),
        (other["id"], ["Zoë-3"]),
        (keys[3], ["Zoë"]),
    ):
        found = nodes.admin("GET", "/members", params={"search": search})["members"]
        assert [member["name"] for member in found] == names


def test_a_link_signs_its_member_in_once_and_opening_it_spends_nothing(nodes):
    lost = issue(nodes, tier="guest")
    path = nodes.here.cli("member", "link", nodes.name).stdout.strip().removeprefix(nodes.here.url)
    visitor = nodes.visitor()

    assert [visitor.get(path).status_code for _ in "12"] == [200, 200]
    assert not visitor.is_signed_in
    assert "of 5,000 tokens" in visitor.post(path).text
    assert nodes.visitor().post(path).status_code == 404
    new = secret_in(visitor.send(f"/keys/{lost['id']}/rotate", confirm="yes"))

    assert [generate(nodes.here, key=key).status for key in (lost["token"], new)] == [401, 200]
    assert path[-32:] not in nodes.there.log() + str(
        nodes.here.sql("SELECT * FROM member_sessions")
    )


def test_a_member_has_at_most_ten_keys_and_a_revoked_one_signs_nobody_in(nodes):
    first = issue(nodes)
    visitor = nodes.visitor().with_key(first["token"])
    keys = [visitor.new_key(f"device {number}") for number in range(9)]

    assert "10 keys" in alert_in(visitor.send("/keys"))
    other = nodes.visitor().with_key(keys[0])
    other.send(f"/keys/{first['id']}/revoke", confirm="yes")

    assert (visitor.is_signed_in, generate(nodes.here, key=first["token"]).status) == (False, 401)
    assert generate(nodes.here, key=other.new_key()).status == 200


def test_no_key_is_a_way_to_a_freer_one_or_to_more_rights(nodes):
    mighty = issue(nodes, admin=True, lender=True, expires_at="2999-01-01", max_uses=5)
    plain, limited, bots = (
        issue(nodes, member=nodes.name, **fields)["token"]
        for fields in ({}, {"daily_tokens": 10}, {"user_header": "X-User"})
    )

    for key in (limited, bots):
        assert nodes.visitor().post("/login", key=key).status_code == 403
    visitor = nodes.visitor().with_key(plain)
    for action in ("rotate", "revoke"):
        assert visitor.send(f"/keys/{mighty['id']}/{action}", confirm="yes").status_code == 403
    made = secret_in(
        nodes.visitor().with_key(mighty["token"]).send("/keys", admin="on", lender="on")
    )
    shown = nodes.here.get("/api/usage", key=made).json()["key"]
    assert (shown["admin"], shown["lender"], shown["max_uses"]) == (False, False, 5)
    assert shown["expires_at"] == mighty["expires_at"]


def test_nobody_sees_or_changes_anothers_things(nodes):
    theirs = issue(nodes, name=f"{nodes.name}-neighbour", label="their laptop")
    visitor = nodes.visitor().with_key(issue(nodes)["token"])

    for action in ("label", "rotate", "revoke"):
        assert visitor.send(f"/keys/{theirs['id']}/{action}", confirm="yes").status_code == 404
    assert visitor.post("/me/keys").status_code == 403, "it has no CSRF token"
    assert not any(
        text in visitor.get("/me").text for text in ("neighbour", "laptop", theirs["id"])
    )
    assert visitor.get("/admin").status_code == 401


def test_consent_and_erasure_cover_all_of_a_members_keys(nodes):
    keys = [issue(nodes)["token"], issue(nodes, member=nodes.name)["token"]]
    answers = [generate(nodes.here, prompt="My diary", key=key) for key in keys]
    others = generate(nodes.here, prompt="Not theirs")
    visitor = nodes.visitor().with_key(keys[1])

    visitor.send("/consent", lent="yes")
    assert "Your text is erased" in visitor.send("/erase", confirm="yes").text

    assert [nodes.here.row_of(it)["prompt"] for it in (*answers, others)] == [
        None,
        None,
        "Not theirs",
    ]
    assert [nodes.here.get("/api/usage", key=key).json()["key"]["lent"] for key in keys] == [
        True
    ] * 2


def test_a_row_that_is_inserted_by_hand_is_a_member(nodes):
    nodes.here.sql(
        f"INSERT INTO token_auth (token, name) VALUES ('{nodes.name}-key', '{nodes.name}')"
    )
    further = nodes.here.add_key(member=nodes.name)
    assert generate(nodes.there, key=further).status == 200

    nodes.here.sql(f"UPDATE token_auth SET max_uses = 1 WHERE token = '{nodes.name}-key'")

    wait_until(lambda: generate(nodes.there, key=further).status == 403)


def test_a_further_key_cannot_change_its_member_or_be_taken_for_another(make_server, engine):
    server = make_server(engine, tiers={"guest": {}})
    server.add_key(name="ann"), server.add_key(member="ann", name="bot"), server.add_key(name="Bot")

    moved = server.cli(
        "token", "edit", server.add_key(member="ann"), "--tier", "guest", check=False
    )
    revoked = server.cli("token", "revoke", "bot", check=False)

    assert "holds for all of a member's keys" in moved.stderr
    assert "2 keys have that name" in revoked.stderr
