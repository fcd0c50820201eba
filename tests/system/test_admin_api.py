"""The admin's actions, through `/admin/api`."""

import pytest

from tests.support.admin import admin_of
from tests.support.clients import begin, generate, wait_until
from tests.support.engine import Engine, faults
from tests.support.sharing import serving

pytestmark = pytest.mark.xdist_group("admin-api")


@pytest.fixture(scope="module")
def engine():
    with Engine() as engine:
        yield engine


@pytest.fixture(scope="module")
def server(engine):
    with serving(engine, concurrent_gens=1) as server:
        yield server


@pytest.fixture(scope="module")
def admin(server):
    return admin_of(server, server.add_key(admin=True))


def test_a_key_is_shown_once_and_works_at_once(server, admin):
    key = admin("POST", "/tokens", {"name": "new", "max_uses": 1}, status=201)

    assert [generate(server, key=key["token"]).status for _ in range(2)] == [200, 403]
    wait_until(lambda: admin("GET", f"/tokens/{key['id']}")["uses"] == 1)
    listed = admin("GET", "/tokens")["tokens"]
    assert key["id"] in [it["id"] for it in listed]
    assert key["token"] not in str(listed) + server.log()


def test_null_removes_a_limit_and_a_missing_field_stays(admin):
    key = admin("POST", "/tokens", {"max_uses": 1, "daily_tokens": 9, "models": ["a"]}, 201)

    changed = admin("PATCH", f"/tokens/{key['id']}", {"max_uses": None, "models": None})

    assert (changed["max_uses"], changed["daily_tokens"], changed["models"]) == (None, 9, [])


def test_maintenance_can_be_put_back_as_it_was_read(admin):
    before = admin("GET", "/maintenance")

    assert admin("PUT", "/maintenance", before | {"on": True})["on"]
    assert admin("PUT", "/maintenance", before) == before


def test_a_span_that_cannot_be_read_is_refused_in_a_sentence(admin):
    refusal = admin("POST", "/blocks", {"address": "10.0.113.7", "for": "a week"}, 400)

    assert refusal["error"]["message"].startswith("The field for should be a span such as 30d")


def test_a_revoked_key_is_refused_at_once(server, admin):
    key = admin("POST", "/tokens", status=201)

    assert admin("DELETE", f"/tokens/{key['id']}")["state"] == "revoked"
    assert generate(server, key=key["token"]).status == 401


@pytest.mark.parametrize(
    ("method", "path", "body", "field"),
    [
        ("POST", "/tokens", {"priority": -1}, "priority"),
        ("POST", "/tokens", {"admin": None}, "admin"),
        ("POST", "/tokens", {"tier": "unknown"}, "tier"),
        ("POST", "/tokens", {"user_header": "Authorization"}, "user_header"),
        ("POST", "/invites", {"tier": "unknown"}, "tier"),
        ("POST", "/invites", {"uses": 0}, "uses"),
        ("POST", "/blocks", {"address": "example.org"}, "address"),
        ("POST", "/blocks", {"address": "10.0.113.7", "for": "soon"}, "for"),
        ("POST", "/blocks", {"address": "10.0.113.7", "for": "2020-01-31"}, "for"),
        ("GET", "/usage?name=ann", None, "name"),
        ("GET", "/usage?by=colour", None, "by"),
        ("GET", "/usage?format=xml", None, "format"),
        ("GET", "/usage?since=01/02/2030", None, "since"),
        ("GET", "/usage?since=2030-02-01&until=2030-01-31", None, "until"),
        ("GET", "/tokens?since=2030-01-31", None, "since"),
        ("GET", "/invites?tier=guest", None, "tier"),
        ("POST", "/tokens", {"max_usses": 1}, "max_usses"),
        ("PATCH", "/backends/backend-1", {}, "drained"),
        ("GET", "/usage?days=0", None, "days"),
        ("GET", "/requests?since=yesterday", None, "since"),
        ("GET", "/requests?cursor=1e999_1", None, "cursor"),
        ("GET", "/requests?adress=1", None, "adress"),
    ],
)
def test_a_mistake_is_refused_by_the_name_of_its_field(admin, method, path, body, field):
    assert admin(method, path, body, status=400)["error"]["param"] == field


def test_what_does_not_exist_is_a_404(admin):
    for method, path in (("GET", "/tokens"), ("DELETE", "/tokens"), ("DELETE", "/live")):
        admin(method, f"{path}/unknown", status=404)
    admin("GET", "/requests/unknown", status=404)
    admin("PATCH", "/backends/unknown", {"drained": True}, status=404)


def test_a_backend_shows_its_speed_and_its_last_error(server, engine, admin):
    engine.pace(0.01, times=1)
    generate(server)
    engine.fail(faults.Die(after=1), when="doomed")
    generate(server, prompt="doomed")

    [backend] = admin("GET", "/backends")["backends"]

    assert (backend["url"], backend["models"]) == (engine.url, ["test-model"])
    assert backend["tokens_per_second"] > 0
    wait_until(lambda: admin("GET", "/backends")["backends"][0]["last_error"])


def test_cancelling_and_draining_reach_other_nodes(make_server, make_engine, real_redis, tmp_path):
    engine = make_engine()
    shared = {"redis_url": real_redis.url, "database_path": tmp_path / "shared.db"}
    here, there = (make_server(engine, concurrent_gens=1, **shared) for _ in range(2))
    admin = admin_of(here, here.add_key(admin=True))
    gate = engine.hold()
    calls = [begin(there, "chat")]
    gate.wait()
    calls.append(begin(there, "chat"))
    there.wait_queue(queued=1)

    jobs = admin("GET", "/live")["requests"]
    assert [job["state"] for job in jobs] == ["running", "waiting"]
    for job, call in zip(reversed(jobs), reversed(calls), strict=True):
        admin("DELETE", f"/live/{job['id']}")
        assert call.finish().error == "An admin cancelled this request."

    assert admin("PATCH", "/backends/backend-1", {"drained": True})["state"] == "drained"
    wait_until(lambda: there.get("/health").status_code == 503)
    assert "is drained" in there.restart(wait="port").get("/health").text
    admin("PATCH", "/backends/backend-1", {"drained": False})
    wait_until(lambda: there.get("/health").ok)


def test_usage_adds_up_by_day_model_and_key(make_server, make_engine):
    engine = make_engine()
    engine.reply("Hi", usage=(7, 3))
    server = make_server(engine)
    key = server.add_key(admin=True)
    for caller in (key, key, None):
        generate(server, key=caller)
    rows = server.rows(3)

    usage = admin_of(server, key)("GET", "/usage?days=7")

    totals = {"requests": 3, "prompt_tokens": 21, "response_tokens": 9, "charged_tokens": 30}
    assert [day["requests"] for day in usage["by_day"][:5]] == [0] * 5
    assert (len(usage["by_day"]), sum(day["requests"] for day in usage["by_day"])) == (7, 3)
    assert usage["by_model"] == [{"model": "test-model", **totals}]
    assert [(it["key"], it["requests"]) for it in usage["by_key"]] == [
        (rows[0]["token"], 2),
        ("", 1),
    ]
    assert usage["timings"]["first_token"]["p99"] == max(row["first_token_time"] for row in rows)


def test_the_log_can_be_listed_and_opened(server, admin):
    request_id = server.row_of(generate(server, prompt="Logged", ip="10.0.2.77"))["request_id"]

    (listed,) = admin("GET", "/requests?ip=10.0.2.77")["requests"]

    assert listed["request_id"] == request_id
    assert admin("GET", f"/requests/{request_id}")["prompt"] == "Logged"


def test_a_misspelt_field_is_refused_even_when_it_is_null(admin):
    key_id = admin("POST", "/tokens", {}, status=201)["id"]

    admin("PATCH", f"/tokens/{key_id}", {"daily_token": None}, status=400)
