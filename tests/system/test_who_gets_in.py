"""With nothing set, strangers and their web pages are kept out, and a home network is not."""

import pytest
import requests

from tests.support.clients import APIS, generate, row_of
from tests.support.engine import words
from tests.support.lending import nginx_before
from tests.support.oddities import shared_fleet

pytestmark = pytest.mark.xdist_group("who_gets_in")

PUBLIC = "203.0.113.9"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "stream": False}
OTHER_ROUTES = {
    "/v1/messages": CHAT,
    "/v1/messages/count_tokens": CHAT,
    "/v1/responses": {"input": "Hi"},
    "/api/chat": CHAT,
    "/v1/embeddings": {"input": "Hi"},
    "/v1/rerank": {"query": "Hi", "documents": ["Ho"]},
}

engines, server = shared_fleet({"test-model": {}}, allowed_origins=["HTTPS://Friend.example:443/"])


@pytest.fixture(scope="module")
def keys():
    return {}


@pytest.fixture
def key(server, keys):
    return keys.get("plain") or keys.setdefault("plain", server.add_key())


@pytest.mark.parametrize("api", APIS)
def test_the_internet_needs_a_key_and_is_told_how_to_get_one(server, key, api):
    refused = generate(server, api, ip=PUBLIC)

    assert refused.status == (101 if api == "websocket" else 401)
    assert "admin for a key or an invite" in refused.shown
    assert generate(server, api, ip=PUBLIC, key=key).text == words(5)


@pytest.mark.parametrize("path", OTHER_ROUTES)
def test_every_other_route_refuses_strangers_too(server, path):
    from_afar = server.post(path, OTHER_ROUTES[path], ip=PUBLIC, key="none")
    from_a_page = server.post(path, OTHER_ROUTES[path], headers={"Origin": "https://x.example"})

    assert (from_afar.status_code, "admin for a key" in from_afar.text) == (401, True)
    assert (from_a_page.status_code, "allowed_origins" in from_a_page.text) == (403, True)


@pytest.mark.parametrize("ip", [None, "192.168.1.20", "10.1.2.3", "172.20.0.1", "fd12::1"])
def test_a_private_network_needs_none(server, ip):
    assert generate(server, ip=ip, key="none").text == words(5)


@pytest.mark.parametrize(
    "headers",
    [
        {"X-Forwarded-For": "2001:db8::1"},
        {"X-Forwarded-For": "100.64.0.1"},
        {"X-Forwarded-For": f"10.0.0.1, {PUBLIC}"},
        {"X-Forwarded-For": f"{PUBLIC}, 172.17.0.1"},  # that proxy is not trusted
        {"X-Forwarded-For": "unknown"},
        {"X-Real-IP": PUBLIC},
        {"CF-Connecting-IP": PUBLIC},
        {"Forwarded": f"for={PUBLIC}"},
        {"X-Forwarded-For": "127.0.0.1", "CF-Connecting-IP": PUBLIC},
        {"X-Forwarded-For": "10.0.0.1", "Forwarded": 'for="[2001:db8::1]:80";proto=https'},
    ],
)
def test_a_caller_who_is_not_known_to_be_local_counts_as_public(server, headers):
    assert generate(server, headers=headers).status == 401


def test_a_proxy_that_is_not_trusted_makes_its_callers_public(make_server, engine):
    server = make_server(engine, trusted_proxies=["10.9.9.9"])

    assert generate(server, ip="192.168.1.20").status == 401
    assert generate(server).text == words(5)


def test_through_nginx_our_page_works_and_the_internet_does_not(server, tmp_path):
    with nginx_before(server, tmp_path) as url:
        own = {"Host": "llm.example.org", "Origin": "https://llm.example.org"}
        assert generate(url, headers=own).text == words(5)
        assert generate(url, headers=own | {"Origin": "https://x.example"}).status == 403
        assert generate(url, ip=PUBLIC).status == 401


@pytest.mark.parametrize(
    ("config", "line", "from_afar", "from_a_page"),
    [
        ({}, "everyone else needs a key", 401, 403),
        ({"tiers": {"anonymous": {"daily_tokens": 1000}}}, "in the tier anonymous", 200, 403),
        ({"auth_required": False}, "and so may any web page", 200, 200),
        ({"auth_required": True}, "Only callers with a key", 401, 401),
    ],
)
def test_the_banner_and_the_admin_pages_say_who_gets_in(
    make_server, engine, config, line, from_afar, from_a_page
):
    server = make_server(engine, **config)
    with requests.Session() as browser:
        page = browser.post(f"{server.url}/admin/sign-in", {"key": server.add_key(admin=True)})

    assert line in page.text
    server.wait_for_log(line)
    assert generate(server, ip=PUBLIC).status == from_afar
    assert generate(server, headers={"Origin": "https://x.example"}).status == from_a_page
    assert ("You need a key" in server.get("/", ip=PUBLIC).text) == (from_afar == 401)


@pytest.mark.parametrize("api", APIS)
def test_a_strangers_page_needs_a_key(server, key, api):
    headers = {"Origin": "https://stranger.example"}

    assert "allowed_origins" in generate(server, api, headers=headers).shown
    assert generate(server, api, headers=headers, key=key).text == words(5)


@pytest.mark.parametrize(
    ("origin", "host", "is_served"),
    [
        ("http://rebound.example:PORT", "rebound.example:PORT", False),
        ("http://rebound.example", "rebound.example:PORT", False),
        ("http://localhost.rebound.example", None, False),
        ("https://lite.koboldai.net.example", None, False),
        ("http://192.168.1.99", "192.168.1.20:PORT", False),
        ("null", None, False),
        ("http://[", None, False),
        ("http://192.168.1.20:PORT", "192.168.1.20:PORT", True),
        ("http://my-pc.local:PORT", "my-pc.local:PORT", True),
        ("http://my-pc.fritz.box:PORT", "my-pc.fritz.box:PORT", True),
        ("http://localhost:8000", None, True),
        ("http://[::1]:8000", None, True),
        ("http://tauri.localhost", None, True),
        ("app://obsidian.md", None, True),
        ("https://lite.koboldai.net", None, True),
        ("https://friend.example", None, True),
    ],
)
def test_which_pages_may_call_without_a_key(server, origin, host, is_served):
    named = {"Origin": origin, "Host": host, "X-Forwarded-For": "127.0.0.1"}
    headers = {name: it.replace("PORT", str(server.port)) for name, it in named.items() if it}

    assert generate(server, headers=headers).status == (200 if is_served else 403)


def test_a_foreign_name_on_a_forwarded_port_is_not_our_page(server):
    """As through Docker or `ssh -L`, where no proxy vouches for the name."""
    headers = {"Origin": "http://rebound.example:81", "Host": "rebound.example:81"}

    assert requests.post(f"{server.url}/api/chat", json=CHAT, headers=headers).status_code == 403


def test_a_key_counts_under_any_scheme(server, key):
    assert generate(server, ip=PUBLIC, headers={"Authorization": f"Token {key}"}).status == 200


def test_a_page_may_not_send_the_headers_of_a_proxy(server):
    asked = {"Access-Control-Request-Headers": "content-type,x-forwarded-host"}

    answer = server.request("OPTIONS", "/api/v1/generate", headers=asked)

    assert answer.headers["Access-Control-Allow-Headers"] == "content-type"


@pytest.mark.parametrize(
    "damage", [lambda it: it[:-1], lambda it: it[1:], lambda it: it[-40:], str.upper, "<{}>".format]
)
def test_a_damaged_key_is_refused_and_its_prompt_is_not_stored(server, key, damage):
    result = generate(server, prompt="A secret", key=damage(key))

    assert (result.status, "all of it was copied" in result.error) == (401, True)
    assert row_of(server, result)["prompt"] is None


@pytest.mark.parametrize("how", ["public_url", "a proxy before nginx"])
def test_the_admins_cookie_is_secure_wherever_tls_ends(make_server, engine, tmp_path, how):
    is_told = how == "public_url"
    server = make_server(engine, public_url="https://llm.example.org" if is_told else None)
    form, headers = {"key": server.add_key(admin=True)}, {"X-Forwarded-Proto": "https"}

    with nginx_before(server, tmp_path) as url:
        answer = requests.post(
            f"{url}/admin/sign-in", form, headers={} if is_told else headers, allow_redirects=False
        )

    assert "Secure" in answer.headers["Set-Cookie"]
