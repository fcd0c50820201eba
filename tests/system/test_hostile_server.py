"""A lender does not trust the server."""

import secrets
import ssl
from types import SimpleNamespace

import pytest

from tests.support.engine import Engine, words
from tests.support.lending import Lender, MockServer
from tests.support.services import make_certificate
from tests.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("hostile_server")

PLAIN = {"model": "test-model", "prompt": "Hi", "max_tokens": 3, "samplers": {}, "options": {}}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """`neighbour` stands for whatever else is on the lender's network."""
    server = MockServer()
    with Engine() as engine, Engine() as neighbour:
        lender = Lender(tmp_path_factory.mktemp("lender"), server, "key", engine, "--slots", 2)
        try:
            yield SimpleNamespace(
                server=server,
                engine=engine,
                neighbour=neighbour,
                lender=lender,
                tunnel=server.next_tunnel(),
            )
        finally:
            server.close()
            lender.close()


@pytest.fixture(autouse=True)
def afresh(home):
    home.engine.reset()


def ask(home, **fields):
    home.tunnel.send({"call": (call := secrets.token_hex(4)), "generation": PLAIN | fields})
    return call


def ending(home, **fields):
    return home.tunnel.wait_for("end", call=ask(home, **fields))["end"]


def saying(*parts, **fields):
    return [{"role": "user", "content": list(parts), **fields}]


def test_a_plain_call_is_served(home):
    home.tunnel.wait_for("end", call=(call := ask(home)), end=None)

    assert "".join(it["delta"]["text"] for it in home.tunnel.having("delta", call=call)) == words(3)


@pytest.mark.parametrize(
    "fields",
    [
        {"model": "another"},
        {"model": "../api/pull"},
        {"model": None},
        {"n": 1000},
        {"max_tokens": 0},
        {"batch": ["Hi"] * 1000},
        {"batch": [[-1]]},
        {"samplers": 5},
        {"messages": [{"role": "user"}], "options": {"chat_template_kwargs": {"messages": [{}]}}},
    ],
    ids=lambda it: repr(it)[:40],
)
def test_what_was_not_offered_is_refused(home, fields):
    assert ending(home, **fields)["kind"] == "refused"
    assert not home.engine.generations


def test_media_must_be_images_inside_the_request(home, tmp_path):
    link, inline = f"{home.neighbour.url}/private.png", "data:image/png;base64,AAAA"
    links = (link, (tmp_path / "x.png").as_uri(), f"{link}\n{inline}", f" {inline}")
    parts = [{"type": "image_url", "image_url": {"url": it}} for it in links]
    parts += [{"type": "image_url", "image_url": link}, {"image_url": {"url": link}}]
    parts += [{"type": it, it: {"url": link}} for it in ("video_url", "audio_url", "file")]

    assert {ending(home, messages=saying(part))["kind"] for part in parts} == {"refused"}
    assert not home.engine.generations

    image = {"type": "image_url", "image_url": {"url": inline}}
    text = {"type": "text", "text": "Hi", "image_url": {"url": link}}
    assert ending(home, messages=saying(image, text, images=[link])) is None
    assert inline in str(home.engine.last.body) and link not in str(home.engine.last.body)
    assert not home.neighbour.requests


def test_unsafe_and_unknown_settings_are_dropped(home):
    unsafe = {"chat_template": "EVIL", "tokenize": "EVIL"}
    unknown = {"model": "EVIL", "lora_path": "EVIL", "keep_alive": "EVIL"}
    options = unsafe | unknown | {"chat_template_kwargs": unsafe | {"enable_thinking": False}}
    messages = saying({"type": "text", "text": "Hi"})

    assert ending(home, messages=messages, options=options, samplers=unknown, path="/EVIL") is None

    assert "EVIL" not in str([(it.path, it.raw) for it in home.engine.requests])
    assert home.engine.last.body["chat_template_kwargs"] == {
        "enable_thinking": False,
        "thinking": False,
    }


def test_no_more_calls_run_than_it_has_slots(home):
    gate = home.engine.hold()
    served = [ask(home), ask(home)]
    gate.wait(2)

    for call in [ask(home) for _ in range(200)]:
        assert home.tunnel.wait_for("end", call=call)["end"]["reason"] == "has no room"

    gate.release()
    assert [home.tunnel.wait_for("end", call=call)["end"] for call in served] == [None, None]
    assert home.engine.peak == 2


def test_the_servers_words_cannot_steer_the_terminal(home):
    home.tunnel.send({"accepted": ["\x1b]0;title\x07\rmark"]})

    assert not {"\x1b", "\x07"} & set(home.lender.says("mark").log())


@pytest.mark.parametrize("frame", ["not JSON", "x" * (17 << 20)], ids=["junk", "too large"])
def test_it_reconnects_after_a_bad_frame(home, frame):
    home.tunnel.send(frame)

    home.tunnel = home.server.next_tunnel()
    assert ending(home) is None


def test_it_outlasts_a_proxy_that_cuts_a_handshake_or_has_lost_the_server(home):
    home.server.refusal, home.server.cuts_handshakes = (404, "<h1>Not Found</h1>"), 1
    home.tunnel.websocket.close()
    home.lender.says("status 404")

    home.server.refusal = None

    home.tunnel = home.server.next_tunnel()
    assert ending(home) is None


def test_a_server_cannot_pile_up_tunnels(home):
    tunnels = [home.tunnel]
    for _ in range(5):
        tunnels[-1].send({"move": True})
        tunnels.append(home.server.next_tunnel())

    home.tunnel = tunnels[-1]
    wait_until(lambda: tunnels[0].is_closed)


def test_the_key_goes_only_to_a_server_whose_certificate_is_trusted(home, cleanup, tmp_path):
    pem = make_certificate(tmp_path / "both.pem")
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem)
    cleanup.callback((server := MockServer(context)).close)
    wary, trusting = (
        Lender(tmp_path, server, "key", home.engine, env=env)
        for env in (None, {"REQUESTS_CA_BUNDLE": str(pem)})
    )
    cleanup.callback(wary.close)
    cleanup.callback(trusting.close)

    wary.says("CERTIFICATE_VERIFY_FAILED")
    assert ending(SimpleNamespace(tunnel=server.next_tunnel())) is None
