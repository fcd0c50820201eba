"""Keys and their limits, on two nodes that share a Redis and a database."""

import contextlib
from collections import Counter
from itertools import cycle, islice

import pytest

from tests.support.clients import APIS, background, begin, generate, in_parallel, wait_until
from tests.support.engine import Engine, Moderation, faults, words
from tests.support.server import Server
from tests.support.services import Redis

pytestmark = pytest.mark.xdist_group("keys")


@pytest.fixture(scope="module")
def engine():
    with Engine(model="big") as engine:
        yield engine


@pytest.fixture(scope="module")
def nodes(engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    with contextlib.ExitStack() as stack:
        redis = Redis(folder)
        stack.callback(redis.kill)
        moderation = stack.enter_context(Moderation())
        small = stack.enter_context(Engine(model="small"))
        cluster = [engine.entry(concurrent_gens=40), small.entry(concurrent_gens=1)]
        config = moderation.config(
            openai_moderation_action="block",
            redis_url=redis.start().url,
            database_path=folder / "shared.db",
            auth_required=True,
            simultaneous_requests_per_ip=40,
            blocked_addresses=["10.0.113.0/24", "10.51.100.7", "fd00:db8::/32"],
            models={"small": {"aliases": ["tiny"]}},
        )
        yield [stack.enter_context(Server(*cluster, workers=n, **config)).start() for n in (2, 1)]


@pytest.fixture
def node(nodes):
    return nodes[0]


@pytest.fixture
def add_key(nodes):
    def add(*flags, **options):
        key = nodes[0].add_key(*flags, **options)
        nodes[1].wait_for_key(key)
        return key

    return add


def wait_everywhere(nodes, check):
    for node in nodes:
        wait_until(lambda node=node: node.on_each_worker_alone(lambda: check(node)))


def burst(nodes, key):
    return in_parallel(lambda node: generate(node, key=key), islice(cycle(nodes), 30))


def held_burst(nodes, engine, key, **fields):
    """A burst in which no reply ends before every request has been admitted or refused."""
    gate = engine.hold(when=key[-8:])
    targets = islice(cycle(nodes), 30)
    calls = [background(generate, node, prompt=key[-8:], key=key, **fields) for node in targets]
    wait_until(lambda: gate.held + sum(call.done() for call in calls) == 30, timeout=30)
    gate.release()
    return [call.result(30) for call in calls]


def statuses(results):
    return Counter(result.status for result in results)


def test_a_burst_gets_exactly_the_keys_uses(nodes, add_key):
    key = add_key(max_uses=5)

    assert statuses(burst(nodes, key)) == {200: 5, 403: 25}
    assert "spent" in generate(nodes[1], key=key).error


def test_a_burst_gets_exactly_the_keys_requests_per_minute(nodes, add_key):
    key = add_key(rpm=7)

    assert statuses(burst(nodes, key)) == {200: 7, 429: 23}
    refused = generate(nodes[1], key=key)
    assert "7 requests a minute" in refused.error
    assert 1 <= int(refused.headers["Retry-After"]) <= 60


def test_a_burst_gets_exactly_the_keys_simultaneous_requests(nodes, engine, add_key):
    key = add_key(simultaneous=4)

    assert statuses(held_burst(nodes, engine, key)) == {200: 4, 429: 26}
    assert generate(nodes[1], key=key).status == 200


def test_a_burst_stops_with_the_request_that_crosses_the_daily_budget(nodes, engine, add_key):
    key = add_key(daily_tokens=250)

    assert statuses(held_burst(nodes, engine, key, max_tokens=100)) == {200: 3, 429: 27}
    assert "250 tokens a day" in generate(nodes[1], key=key).error


def test_the_daily_budget_counts_true_tokens_and_only_todays(node, engine, add_key):
    key = add_key(daily_tokens=100)
    key_id = node.get("/api/usage", key=key).json()["key"]["id"]
    into = "INSERT INTO daily_usage (token, day, model, requests, prompt_tokens, response_tokens)"
    node.sql(f"{into} VALUES (?, '2020-01-01', 'big', 1, 900, 900)", [key_id])
    engine.reply("Hi", usage=(30, 10), when="forty")

    results = [generate(node, prompt="forty", key=key, max_tokens=500) for _ in range(4)]

    assert [result.status for result in results] == [200, 200, 200, 429]


def test_refused_requests_use_no_quota(node, engine, add_key):
    key = add_key(max_uses=2, rpm=2, simultaneous=1, models="big")
    engine.fail(faults.Status(400), when="the engine refuses")
    gate = engine.hold(when="first use")

    refusals = [
        generate(node, key=key, temperature="hot"),
        generate(node, key=key, prefix="/small"),
        generate(node, key=key, prompt="forbidden"),
        generate(node, key=key, prompt="the engine refuses"),
        generate(node, key=key, ip="10.0.113.9"),
    ]
    first = begin(node, key=key, prompt="first use")
    gate.wait()
    refusals.append(generate(node, key=key))
    gate.release()

    assert [result.status for result in refusals] == [400, 403, 400, 400, 403, 429]
    assert first.finish().status == 200
    assert [generate(node, key=key).status for _ in range(2)] == [200, 403]


def test_a_key_reaches_only_its_models(node, add_key):
    key = add_key(models="tiny")

    unnamed = generate(node, "chat", key=key)
    other = generate(node, "chat", key=key, model="big")

    assert unnamed.body["model"] == "small"
    assert (other.status, other.error) == (403, "This key may not use the model big, only tiny.")


def test_edits_and_revocation_reach_every_process(nodes, node, add_key):
    key = add_key(name="edited")

    def answers(status):
        return lambda node: generate(node, prompt="forbidden", key=key).status == status

    wait_everywhere(nodes, answers(400))
    node.cli("token", "edit", "edited", "--no-moderation")
    wait_everywhere(nodes, answers(200))
    node.cli("token", "edit", "edited", "--max-uses", 1)
    wait_everywhere(nodes, answers(403))
    node.cli("token", "edit", "edited", "--max-uses", "none")
    wait_everywhere(nodes, answers(200))
    node.cli("token", "revoke", "edited")
    wait_everywhere(nodes, answers(401))


def test_every_way_of_sending_a_key_works_on_every_api(node, add_key):
    key = add_key()
    placeholder = {"Authorization": "Bearer none"}

    for api in APIS:
        for way in (
            {"key": key},
            {"headers": {"X-Api-Key": key}},
            {"prefix": f"/key/{key}"},
            {"prefix": f"/key/{key}/big/api", "headers": placeholder},
        ):
            assert generate(node, api, **way).text == words(5), (api, way)
    for api, path in (
        ("kobold", "generate"),
        ("websocket", "stream"),
        ("chat", "chat/completions"),
    ):
        assert generate(node, api, path=f"/v1/{path}?key={key}").text == words(5)
    assert generate(node, "websocket", **{"X-API-KEY": key}).text == words(5)


def test_a_refusal_says_what_is_wrong_with_the_key(nodes, node, engine, add_key):
    keys = {"missing": None, "invalid": "sk-llm-wrong", "spent": add_key(max_uses=0)}
    keys |= {"expired": add_key(), "revoked": add_key()}
    node.cli("token", "edit", keys["expired"], "--expires", "2020-01-01")
    node.cli("token", "revoke", keys["revoked"])
    wait_everywhere(nodes, lambda node: not node.get("/api/usage", key=keys["revoked"]).ok)

    for problem, key in keys.items():
        for api in APIS:
            assert problem in generate(node, api, "not allowed", key=key).shown, api
        assert generate(node, key=key).status == (403 if problem == "spent" else 401)
    assert not any("not allowed" in prompt for prompt in engine.prompts)


def test_a_stored_hash_is_not_a_key(node, add_key):
    add_key(name="hashed")
    stored = node.sql("SELECT token FROM token_auth WHERE name = 'hashed'")[0]["token"]

    for guess in (stored, stored.removeprefix("sha256:")):
        assert generate(node, key=guess).status == 401


def test_a_row_inserted_by_hand_is_a_key(nodes, node):
    node.sql("INSERT INTO token_auth (token, priority, max_uses) VALUES ('By-Hand', 7, 1)")
    node.wait_for_key("By-Hand")

    assert generate(node, key="by-hand").status == 401
    assert [generate(node, key="By-Hand").status for _ in range(2)] == [200, 403]
    node.sql("DELETE FROM token_auth WHERE token = 'By-Hand'")
    wait_everywhere(nodes, lambda node: generate(node, key="By-Hand").status == 401)


def test_a_holder_sees_their_own_usage_and_what_is_left(nodes, node, engine, add_key):
    key, other = add_key(name="Ann", max_uses=10, daily_tokens=1000), add_key()
    engine.reply("Hi", usage=(7, 2), when="counted")
    for each in (key, key, other):
        node.row_of(generate(node, prompt="counted", key=each))

    report = nodes[1].get("/api/usage", key=key).json()

    assert report["key"]["name"] == "Ann"
    assert report["used"] == {"uses": 2, "tokens_today": 18}
    assert report["remaining"] == {"uses": 8, "tokens_today": 982}
    assert [(day["model"], day["requests"]) for day in report["usage"]] == [("big", 2)]
    assert node.get("/api/usage").status_code == 401


def test_blocked_addresses_are_refused_everywhere_even_with_a_key(node, add_key):
    key = add_key()

    for ip in ("10.0.113.200", "10.51.100.7", "::ffff:10.51.100.7", "fd00:db8:1::5"):
        assert all("blocked" in generate(node, api, ip=ip, key=key).shown for api in APIS), ip
        assert node.get("/api/stats", ip=ip).status_code == 403
    assert generate(node, ip="10.0.2.1, 10.51.100.7", key=key).status == 403
    assert generate(node, ip="10.51.100.8", key=key).status == 200


def test_without_auth_required_a_key_buys_priority_and_an_unknown_one_is_none(
    make_server, make_engine
):
    engine = make_engine()
    server = make_server(engine, concurrent_gens=1, simultaneous_requests_per_ip=5)
    keys = {"unknown": "placeholder", "usual": server.add_key(), "best": server.add_key(priority=1)}
    gate = engine.hold(times=1)
    calls = [begin(server, prompt="running")]
    gate.wait()
    for name, key in keys.items():
        calls.append(begin(server, prompt=name, key=key))
        server.wait_queue(queued=len(calls) - 1)

    gate.release()

    assert {call.finish().status for call in calls} == {200}
    assert engine.prompts == ["running", "best", "usual", "unknown"]
