"""Tiers, and the users behind one key, on two workers."""

import json
import time
from itertools import count

import pytest

from tests.support.admin import admin_of
from tests.support.clients import APIS, begin, generate, in_parallel, wait_until
from tests.support.dialects import DIALECTS, ask
from tests.support.engine import Engine, words
from tests.support.sharing import serving

pytestmark = pytest.mark.xdist_group("tiers")

TIERS = {
    "member": {"priority": 50},
    "guest": {"priority": 200, "models": ["small"], "max_context": 300, "max_new_tokens": 3},
    "hasty": {"requests_per_minute": 2},
    "thrifty": {"daily_tokens": 15},
    "mistyped": {"models": ["small", "bgi"]},
    "single": {"simultaneous": 1},
    "anonymous": {"models": ["small"], "daily_tokens": 30, "requests_per_minute": 3},
}
_addresses = (f"10.51.100.{number}" for number in count(1))


@pytest.fixture(scope="module")
def running():
    config = {"workers": 2, "concurrent_gens": 1, "default_model": "big", "tiers": TIERS}
    with (
        Engine(model="big") as big,
        Engine(model="small") as small,
        serving(big, small, simultaneous_requests_per_ip=10, **config) as server,
    ):
        yield server, big, small, admin_of(server, server.add_key(admin=True))


@pytest.fixture
def server(running):
    running[1].reset()
    running[2].reset()
    return running[0]


@pytest.fixture
def big(running, server):
    return running[1]


@pytest.fixture
def small(running, server):
    return running[2]


@pytest.fixture
def admin(running):
    return running[3]


@pytest.fixture
def key_in(admin):
    return lambda tier, **own: admin("POST", "/tokens", {"tier": tier, **own}, 201)["token"]


@pytest.fixture(params=["guest", "no key"])
def barred(request, key_in):
    """A caller who may use only the small model."""
    return {"key": key_in("guest")} if request.param == "guest" else {"ip": next(_addresses)}


def listed(server, **caller):
    return [it["id"] for it in server.get("/v1/models", **caller).json()["data"]]


def served_order(server, engine, callers):
    """Queues each behind a held request, and gives their prompts as the engine then got them."""
    gate = engine.hold(times=1)
    calls = [begin(server, "completions", "held", **callers[0][1])]
    gate.wait()
    for queued, (prompt, caller) in enumerate(callers, 1):
        calls.append(begin(server, "completions", prompt, **caller))
        wait_until(lambda queued=queued: server.redis().hlen("llm:tickets") == queued + 1)
    gate.release()
    assert {call.finish().status for call in calls} == {200}
    return engine.prompts[1:]


def test_a_tiers_limit_counts_for_each_key_and_a_keys_own_beats_it(server, key_in):
    keys = [key_in("hasty"), key_in("hasty"), key_in("hasty", requests_per_minute=3)]

    statuses = [[generate(server, key=key).status for _ in range(4)] for key in keys]

    assert [each.count(200) for each in statuses] == [2, 2, 3]


def test_a_key_has_a_priority_of_its_own_only_if_one_was_given(server, big, key_in):
    given_back = server.add_key(name="given-back", tier="member", priority=300)
    server.cli("token", "edit", "given-back", "--priority", "none")
    keys = {"own": key_in("member", priority=100), "none": key_in(None), "tier": key_in("member")}
    keys |= {"given back": given_back, "best": key_in("member", priority=1)}

    order = served_order(server, big, [(name, {"key": key}) for name, key in keys.items()])

    assert order == ["best", "tier", "given back", "none", "own"]


def test_an_edit_applies_to_a_running_server_and_a_tier_that_has_left_is_named(server, admin):
    server.edit_config(tiers=TIERS | {"trial": {"models": ["small"]}})
    key = server.cli("token", "add", "--tier", "trial", "--name", "tried").stdout.strip()

    def until(check):
        wait_until(lambda: server.on_each_worker_alone(check))

    until(lambda: server.get("/api/usage", key=key).ok)
    assert generate(server, "chat", key=key, model="big").status == 403
    server.edit_config(tiers=TIERS | {"trial": {"daily_tokens": 777}})
    until(lambda: listed(server, key=key) == ["big", "small"])
    assert generate(server, "chat", key=key, model="big").status == 200
    (shown,) = admin("GET", "/tokens?name=tried")["tokens"]
    assert (shown["daily_tokens"], shown["in_force"]["daily_tokens"]) == (None, 777)

    server.edit_config(tiers=TIERS)
    until(lambda: server.get("/api/usage", key=key).status_code == 403)
    refused = generate(server, "chat", key=key)
    assert refused.status == 403
    assert "tier, trial, no longer exists" in refused.error
    assert listed(server, key=key) == ["small"]


def test_the_command_refuses_a_tier_that_the_config_lacks(server):
    done = server.cli("token", "add", "--tier", "membre", check=False)

    assert (done.returncode, done.stdout) == (1, "")
    assert "no tier membre. It has: member, guest" in done.stderr


def test_a_mistyped_model_gets_a_warning_in_a_tier_and_in_a_key(server):
    of_tier = "The config names the model bgi, but the backends serve: big, small."
    of_key = "Warning: Models: this server has no smal, only big, small."

    assert of_tier in server.log()
    assert of_tier in server.cli("config", "check").stderr
    assert of_key in server.cli("token", "add", "--name", "typo", "--models", "big,smal").stderr
    assert of_key in server.cli("token", "edit", "typo", "--models", "smal").stderr


def test_discovery_shows_only_what_the_caller_may_use(server, barred):
    def get(path):
        return server.get(path, **barred).json()

    assert listed(server, **barred) == ["small"]
    assert [it["name"] for it in get("/api/tags")["models"]] == ["small"]
    assert get("/api/v1/model")["result"] == get("/v1/internal/model/info")["model_name"] == "small"
    assert server.get("/v1/models/big", **barred).status_code == 403
    assert server.get("/big/api/v1/model", **barred).status_code == 403
    assert server.post("/api/show", {"model": "big"}, **barred).status_code == 403
    assert get("/v1/models/other")["error"]["message"].endswith("This server has: small.")


def test_discovery_gives_the_tiers_sizes(server, key_in):
    def sizes(key):
        shown = server.post("/api/show", {"model": "small"}, key=key).json()["model_info"]
        return {
            server.get("/v1/models/small", key=key).json()["max_model_len"],
            server.get("/api/extra/true_max_context_length", key=key).json()["value"],
            *(size for name, size in shown.items() if name.endswith("context_length")),
        }

    guest = key_in("guest")

    assert (sizes(guest), sizes(key_in("member"))) == ({300}, {8192})
    assert server.get("/api/v1/config/max_length", key=guest).json() == {"value": 3}


def test_naming_a_barred_model_is_a_403_and_naming_none_gives_an_allowed_one(server, big, barred):
    refusals = [generate(server, api, model="big", **barred) for api in ("chat", "completions")]
    refusals += [ask(server, dialect, model="big", **barred) for dialect in DIALECTS]

    assert {it.status for it in refusals} == {403}
    for api in APIS:
        assert (
            "not use the model big, only small"
            in generate(server, api, prefix="/big", **barred).shown
        )
    assert generate(server, "chat", **barred).body["model"] == "small"
    assert big.generations == []


def test_a_tier_shortens_replies_and_stories_and_refuses_a_long_chat(server, small, key_in):
    key, story = key_in("guest"), "word " * 1000 + "end"

    assert generate(server, prompt=story, max_tokens=50, key=key).text == words(3)
    assert small.last.prompt.endswith("end")
    assert 200 < len(small.last.prompt.split()) <= 297
    refused = generate(server, "chat", story, key=key)
    assert refused.status == 400
    assert "the tier guest allows this key a context of 300" in refused.error


def test_a_refusal_names_the_limit_whose_it_is_and_when_it_renews(server, big, key_in):
    big.reply("Hi", usage=(10, 5))
    hasty, thrifty, single = map(key_in, ("hasty", "thrifty", "single"))
    too_soon = [generate(server, "chat", key=hasty) for _ in range(3)][-1]
    spent = [generate(server, "chat", key=thrifty) for _ in range(2)][-1]
    gate = big.hold()
    with begin(server, key=single):
        gate.wait()
        crowded = generate(server, "chat", key=single)

    wait = too_soon.headers["Retry-After"]
    assert too_soon.error == f"This key's limit is 2 requests a minute. It renews in {wait} s."
    assert spent.error == (
        "This key has spent its budget of 15 tokens a day. It renews at midnight UTC."
    )
    assert "your limit is 1, for this key" in crowded.error
    server.wait_idle()


def test_users_take_turns_within_their_keys_share(server, big, key_in):
    bot, other = key_in(None, user_header="X-User"), key_in(None)

    def of(user):
        return user, {"key": bot, "headers": {"X-User": user}}

    order = served_order(
        server, big, [*map(of, ["ann"] * 3 + ["bob", "cat"]), ("me", {"key": other})]
    )

    assert order == ["me", "ann", "bob", "cat", "ann", "ann"]


def test_users_share_their_keys_limits(server, key_in):
    bot = key_in("hasty", user_header="X-User")

    results = in_parallel(lambda user: generate(server, key=bot, headers={"X-User": user}), "abcde")

    assert sorted(it.status for it in results) == [200, 200, 429, 429, 429]


def test_users_show_in_usage_bounded_or_hashed(server):
    def users(name, *flags):
        key = server.add_key(*flags, name=name, user_header="X-User")
        for user in ("ann@example.org", "ann@example.org", "x" * 500):
            row = server.row_of(generate(server, key=key, headers={"X-User": user}))
        report = server.cli("usage", "--by", "user", "--key", name, "--format", "json").stdout
        return [(it["user"], it["requests"]) for it in json.loads(report)], row

    (plain, _), (hashed, row) = users("open-bot"), users("private-bot", "--no-log")

    assert (plain[0], len(plain[1][0])) == (("ann@example.org", 2), 64)
    assert [(len(user), requests) for user, requests in hashed] == [(16, 2), (16, 1)]
    assert "ann" not in str(hashed)
    assert "xxx" not in str(row)


def test_callers_without_a_key_are_limited_by_address_even_over_a_restart(server, small):
    wait_until(lambda: time.time() % 86400 < 86400 - 45, 50, "midnight to pass", interval=1)
    small.reply("Hi", usage=(10, 5), when="dear")
    small.reply("Hi", usage=(1, 1), when="cheap")
    spender, hurried = next(_addresses), next(_addresses)
    uses = [("dear", spender)] * 2 + [("cheap", hurried)] * 3
    uses += [("cheap", f"fd00:db8::{number}") for number in (1, 2, 3)]
    for prompt, ip in uses:
        assert server.row_of(generate(server, prompt=prompt, ip=ip))["status"] == 200

    def check():
        def error(ip):
            return generate(server, "chat", "cheap", ip=ip).error or ""

        assert error(spender).startswith("Your address has spent its budget of 30 tokens a day.")
        for ip in (hurried, "fd00:db8::4"):
            assert error(ip).startswith("Your address's limit is 3 requests a minute.")
        assert error(next(_addresses)) == ""

    check()
    server.restart()
    check()
