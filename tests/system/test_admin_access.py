"""Who gets into the admin pages and their API."""

import itertools
import re

import pytest
from flask import Flask

from llm_server.routes.admin import api
from llm_server.routes.pages import add_pages
from tests.support.clients import wait_until
from tests.support.engine import Engine
from tests.support.sharing import serving

pytestmark = pytest.mark.xdist_group("admin-access")

COOKIE = "llm_server_admin"
_addresses = (f"10.0.113.{number}" for number in itertools.count(1))


@pytest.fixture(scope="module")
def server():
    with Engine() as engine, serving(engine, workers=2) as server:
        yield server


@pytest.fixture(scope="module")
def admin_key(server):
    return server.add_key(admin=True, name="private-name")


def admin_routes():
    app = Flask(__name__, static_folder=None)
    app.register_blueprint(api.blueprint)
    add_pages(app)
    return [
        (method, re.sub("<.*?>", "restore", rule.rule))
        for rule in app.url_map.iter_rules()
        for method in rule.methods
        if rule.rule.startswith("/admin") and "sign-in" not in rule.rule
    ]


def sign_in(server, key, ip=None, **options):
    """From a new address unless one is given, since attempts are limited."""
    return server.post("/admin/sign-in", data={"key": key}, ip=ip or next(_addresses), **options)


def cookies_of(server, key):
    return {COOKIE: sign_in(server, key).cookies[COOKIE]}


def is_in(server, cookies):
    return server.get("/admin/keys", cookies=cookies).status_code == 200


def csrf_token(server, cookies):
    return re.search(r'name="csrf" value="(\w+)"', server.get("/admin", cookies=cookies).text)[1]


def issue(server, admin_key, **fields):
    key = server.post("/admin/api/tokens", fields, key=admin_key, ip=next(_addresses)).json()
    server.wait_for_key(key["token"])
    return key


def test_a_visitor_gets_nothing_from_any_admin_route(server, admin_key):
    routes = admin_routes()
    assert len(routes) > 50

    for method, path in routes:
        response = server.request(method, path, headers={"Origin": "https://other.example"})
        assert response.status_code == 401, (method, path)
        assert "private-name" not in response.text
        assert not any(name.lower().startswith("access-control") for name in response.headers)


def test_an_ordinary_key_opens_neither_the_pages_nor_the_api(server, admin_key):
    key = issue(server, admin_key)["token"]

    refused = sign_in(server, key)

    assert (refused.status_code, refused.headers.get("Set-Cookie")) == (401, None)
    assert server.get("/admin/api/tokens", key=key, ip=next(_addresses)).status_code == 401


def test_the_api_takes_no_cookie_and_no_key_in_the_url(server, admin_key):
    assert server.get("/admin/api/tokens", cookies=cookies_of(server, admin_key)).status_code == 401
    assert server.get(f"/admin/api/tokens?key={admin_key}").status_code == 401


def test_the_cookie_is_private_and_works_on_every_worker(server, admin_key):
    plain = sign_in(server, admin_key)
    secure = sign_in(server, admin_key, headers={"X-Forwarded-Proto": "https"})

    attributes = set(plain.headers["Set-Cookie"].split("; "))
    assert {"HttpOnly", "SameSite=Strict", "Path=/admin"} <= attributes
    assert "Secure" not in attributes
    assert "Secure" in secure.headers["Set-Cookie"].split("; ")
    assert server.on_every_worker(lambda: is_in(server, {COOKIE: plain.cookies[COOKIE]}))


def test_nothing_that_sql_holds_works_as_a_cookie(server, admin_key):
    cookies_of(server, admin_key)
    rows = server.sql("SELECT digest, token FROM admin_sessions")
    rows += server.sql("SELECT token FROM token_auth")

    assert not any(is_in(server, {COOKIE: value}) for row in rows for value in row.values())


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE token_auth SET revoked = 1 WHERE token LIKE 'sha256:' || ? || '%'",
        "UPDATE token_auth SET admin = 0 WHERE token LIKE 'sha256:' || ? || '%'",
        "UPDATE token_auth SET expires_at = 1 WHERE token LIKE 'sha256:' || ? || '%'",
        "DELETE FROM token_auth WHERE token LIKE 'sha256:' || ? || '%'",
        "UPDATE admin_sessions SET expires_at = 1 WHERE token = ?",
    ],
    ids=["revoked", "demoted", "expired", "deleted", "old"],
)
def test_a_sign_in_ends_with_its_key_or_its_time(server, admin_key, change):
    key = issue(server, admin_key, admin=True)
    cookies = cookies_of(server, key["token"])
    assert is_in(server, cookies)

    server.sql(change, [key["id"]])

    assert not is_in(server, cookies)


def test_restoring_a_revoked_key_restores_no_cookie(server, admin_key):
    key = issue(server, admin_key, admin=True)
    cookies, path = cookies_of(server, key["token"]), f"/admin/api/tokens/{key['id']}"
    as_admin = {"key": admin_key, "ip": next(_addresses)}

    server.request("DELETE", path, **as_admin)
    restored = server.request("PATCH", path, json={"revoked": False}, **as_admin)

    assert restored.json()["state"] == "active"
    assert not is_in(server, cookies)


def test_a_revoked_key_loses_the_api(server, admin_key):
    key = issue(server, admin_key, admin=True)
    as_itself = {"key": key["token"], "ip": next(_addresses)}

    assert server.request("DELETE", f"/admin/api/tokens/{key['id']}", **as_itself).ok

    wait_until(
        lambda: server.on_every_worker(lambda: not server.get("/admin/api/live", **as_itself).ok)
    )


def test_signing_out_ends_the_cookie_on_the_server(server, admin_key):
    cookies = cookies_of(server, admin_key)

    server.post("/admin/sign-out", data={"csrf": csrf_token(server, cookies)}, cookies=cookies)

    assert not is_in(server, cookies)


def test_every_form_needs_the_csrf_token_of_its_own_cookie(server, admin_key):
    cookies = cookies_of(server, admin_key)
    anothers = csrf_token(server, cookies_of(server, admin_key))
    forms = [path for method, path in admin_routes() if method == "POST" and "/api/" not in path]

    for path, data in itertools.product(forms, ({}, {"csrf": anothers}, {"csrf": "é"})):
        assert server.post(path, data=data, cookies=cookies).status_code == 403, path
    assert sign_in(server, admin_key, headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403


def test_a_refused_form_comes_back_as_it_was_typed(server, admin_key):
    cookies = cookies_of(server, admin_key)
    data = {"csrf": csrf_token(server, cookies), "name": "typed", "priority": "-1"}

    response = server.post("/admin/keys/new", data=data, cookies=cookies)

    assert response.status_code == 400
    assert "The field priority" in response.text
    assert 'value="typed"' in response.text


def test_pages_allow_only_their_own_scripts_and_are_not_cached(server, admin_key):
    cookies = cookies_of(server, admin_key)

    for path in ("/admin", "/admin/requests/unknown", "/admin/usage?days=0"):
        headers = server.get(path, cookies=cookies).headers
        policy = set(headers["Content-Security-Policy"].split("; "))
        assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= policy
        assert headers["Cache-Control"] == "no-store"


def test_after_ten_guesses_even_the_right_key_must_wait(server, admin_key):
    ip = next(_addresses)

    guesses = [sign_in(server, "wrong", ip) for _ in range(5)]
    guesses += [server.get("/admin/api/live", key="wrong", ip=ip) for _ in range(5)]

    assert {guess.status_code for guess in guesses} == {401}
    for late in (
        sign_in(server, admin_key, ip),
        server.get("/admin/api/live", key=admin_key, ip=ip),
    ):
        assert late.status_code == 429
        assert int(late.headers["Retry-After"]) > 0
    assert sign_in(server, admin_key).status_code == 303


def test_an_admins_polling_is_not_counted_as_guessing(server, admin_key):
    ip = next(_addresses)

    assert all(server.get("/admin/api/live", key=admin_key, ip=ip).ok for _ in range(30))


def test_without_redis_an_admin_stays_in_but_nobody_may_guess(make_server, engine, real_redis):
    server = make_server(engine, redis_url=real_redis.url)
    key = server.add_key(admin=True)
    cookies = cookies_of(server, key)

    real_redis.kill()

    assert server.get("/admin", cookies=cookies).status_code == 200
    assert [sign_in(server, guess).status_code for guess in (key, "wrong")] == [503, 503]
