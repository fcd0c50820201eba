"""Every request that a real client was recorded sending is served."""

import json

import pytest

from tests.support.clients import PATHS, HttpCall, WebSocketCall
from tests.support.engine import words
from tests.support.recordings import client_requests
from tests.support.sharing import shared_server

pytestmark = pytest.mark.xdist_group("recorded_clients")
engine, server = shared_server({"length": 4})

REQUESTS = client_requests()


def api_of(recorded):
    """The API on which this request generates, if it does."""
    for api in ("kobold", "kobold-sse", "websocket", "chat", "completions"):
        route = PATHS[api].split("/", 3)[3]
        if recorded["body"] and recorded["path"].endswith(route):
            return api
    return None


@pytest.mark.parametrize("name", [name for name in REQUESTS if api_of(REQUESTS[name])])
def test_a_recorded_generation_gets_its_reply(server, engine, name):
    recorded = REQUESTS[name]
    api, body, headers = api_of(recorded), recorded["body"], recorded["headers"]
    if api == "websocket":  # the library offers the same compression by itself
        headers = {k: v for k, v in headers.items() if not k.startswith("Sec-Websocket")}
    call = WebSocketCall if api == "websocket" else HttpCall

    result = call(api, f"127.0.0.1:{server.port}", recorded["path"], body, headers, 30).finish()

    assert (result.text, result.error, result.complete) == (words(4), None, True)
    if "prompt" in body:
        assert engine.last.prompt == body.get("memory", "") + body["prompt"]
    else:
        assert len(engine.last.body["messages"]) == len(body["messages"])


@pytest.mark.parametrize("name", [name for name in REQUESTS if not api_of(REQUESTS[name])])
def test_any_other_recorded_request_succeeds(server, name):
    method, path, headers, body = map(REQUESTS[name].get, ("method", "path", "headers", "body"))

    response = server.request(method, path, headers=headers, data=body and json.dumps(body))

    assert response.status_code == (204 if method == "OPTIONS" else 200), response.text
    assert response.headers["Access-Control-Allow-Origin"] == "*"
