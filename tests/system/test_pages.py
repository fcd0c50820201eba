"""What the public pages hold before any script runs."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.clients import generate, wait_until
from tests.support.engine import Engine
from tests.support.server import Server

pytestmark = pytest.mark.xdist_group("pages")

PROXIED = {
    "X-Forwarded-Proto": "https",
    "X-Forwarded-Host": "llm.example.org",
    "X-Forwarded-Prefix": "/gpus",
}


@pytest.fixture(scope="module")
def server():
    with Engine(context=4096) as engine:
        server = Server(engine, title="Tea & <GPUs>", notice="Be <kind>.")
        with contextlib.closing(server):
            yield server.start()


def connect_urls(response):
    return set(re.findall(r"<code data-path[^>]*>(.*?)</code>", response.text))


def test_the_page_shows_the_title_the_notice_and_each_model(server):
    html = server.get("/").text

    assert "<h1>Tea &amp; &lt;GPUs&gt;</h1>" in html
    assert "Be &lt;kind&gt;." in html
    assert "<h3>test-model</h3>" in html
    assert "4,096 tokens of context" in html


def test_a_request_is_counted_but_nothing_private_is_shown(server):
    key = server.add_key(name="private-name")
    generate(server, prompt="private-prompt", key=key, ip="10.0.113.9")

    wait_until(lambda: ": 1 requests</title>" in server.get("/").text)
    wait_until(lambda: "last 5 minutes</dt><dd>1<" in server.get("/").text)
    backend_url = server.config["cluster"][0]["backend_url"]
    for path in ("/", f"/key/{key}/", "/parts/figures", "/parts/load"):
        response = server.get(path)
        assert response.status_code == 200
        for private in (key, "private-", "10.0.113.9", backend_url):
            assert private not in response.text


@pytest.mark.parametrize(
    ("headers", "base"),
    [
        ({"Host": "llm.example.org:8080"}, "://llm.example.org:8080"),
        ({"Host": "llm.example.org", "X-Forwarded-Proto": "https"}, "s://llm.example.org"),
        (PROXIED, "s://llm.example.org/gpus"),
        ({"Host": "a.example", **dict.fromkeys(PROXIED, "//not valid")}, "://a.example"),
    ],
)
def test_the_connect_urls_are_those_that_the_visitor_used(server, headers, base):
    assert connect_urls(server.get("/", headers=headers)) == {
        f"http{base}",
        f"http{base}/api",
        f"http{base}/openai/v1",
        f"ws{base}/api/v1/stream",
    }


def test_a_client_that_is_no_browser_gets_json_for_an_unknown_route(server):
    assert server.get("/openai/v1").json()["error"]["code"] == "not_found"


def test_a_new_server_with_nothing_working_still_has_pages(make_server, engine):
    engine.stop()
    server = make_server(engine, wait="port", trusted_proxies=["10.0.2.1"])
    server.sql("DROP TABLE hourly_load")

    status, admin = server.get("/", headers=PROXIED), server.get("/admin")

    assert status.status_code == 200
    assert "No backend is available" in status.text
    assert "The chart is not available" in status.text
    assert engine.url not in status.text
    assert server.url in connect_urls(status), "a proxy that is not trusted was believed"
    assert admin.status_code == 401
    assert "llm-server token add --admin" in admin.text
    assert "<form" not in admin.text


def test_the_connect_urls_use_public_url_and_the_page_says_what_is_logged(make_server, engine):
    server = make_server(engine, public_url="https://llm.example.org/gpus", log_prompts=False)

    response = server.get("/")

    assert "<code>https://llm.example.org/gpus/openai/v1</code>" in response.text
    assert not connect_urls(response), "the browser would put its own address there"
    assert "Prompts and replies are not stored." in response.text


def test_a_join_form_that_is_sent_many_times_at_once_spends_one_use(server):
    path = f"/join/{server.cli('invite', 'add').stdout.strip()}"
    form = {"name": "hasty", "once": re.search('"once" value="(.+?)"', server.get(path).text)[1]}

    with ThreadPoolExecutor() as pool:
        pages = list(pool.map(lambda _: server.post(path, data=form).text, range(4)))

    assert len({re.search('id="secret">(.+?)<', html)[1] for html in pages}) == 1
    assert server.post(path, data=form | {"once": "another"}).status_code == 403
    server.sql("UPDATE switches SET value = '1' || SUBSTR(value, 11) WHERE name LIKE 'form:%'")
    assert "sk-llm-" not in server.post(path, data=form).text
