"""A refusal or a failure reaches each client in the form that it shows."""

import openai
import pytest

from tests.support.clients import BLOCKING_APIS, SSE_APIS, STREAMING_APIS, begin, generate, row_of
from tests.support.engine import faults, words
from tests.support.sharing import shared_server

pytestmark = pytest.mark.xdist_group("refusals")
engine, server = shared_server(simultaneous_requests_per_ip=1)

HTTP_APIS = (*BLOCKING_APIS, *SSE_APIS)


@pytest.mark.parametrize("api", ["kobold", "kobold-sse"])
def test_a_kobold_refusal_is_where_each_client_looks_but_never_in_the_story(server, engine, api):
    gate = engine.hold()
    with begin(server):
        gate.wait()
        result = generate(server, api)
    server.wait_idle()

    body = result.body
    assert (result.status, "results" in body) == (429, False)
    assert body["detail"]["msg"] == body["error"]["message"] == body["result"]
    assert "Too many requests at once" in body["result"]
    assert result.headers["Access-Control-Allow-Origin"] == "*"


def test_the_sdk_raises_a_refusal_and_the_status_line_holds_the_reason(server):
    with pytest.raises(openai.BadRequestError) as raised:
        server.openai().completions.create(model="any", prompt="")

    assert (raised.value.code, raised.value.param) == ("invalid_request", "prompt")
    assert "The field prompt is empty." in raised.value.response.reason_phrase
    assert raised.value.response.headers["x-should-retry"] == "false"


@pytest.mark.parametrize("api", HTTP_APIS)
def test_a_quick_failure_keeps_its_status_even_on_a_stream(server, engine, api):
    engine.fail(faults.Status(500))

    result = generate(server, api)

    assert (result.status, result.text) == (503, "")
    assert result.error.startswith("The generation failed")


@pytest.mark.parametrize("api", (*BLOCKING_APIS, *STREAMING_APIS))
def test_a_later_failure_never_looks_like_a_whole_reply(server, engine, api):
    engine.fail(faults.Die(after=2))

    result = generate(server, api)

    assert "The reply was cut off" in result.shown
    assert result.finish_reason in (None, "error")
    if api in BLOCKING_APIS:
        assert (result.status, result.text) == (503, "")
    elif api in ("kobold-sse", "websocket"):  # their clients know no error event
        assert result.text.startswith(words(2) + "\n\n[Error 503: ")
    else:
        assert (result.text, result.complete) == (words(2), False)


def test_the_sdk_raises_a_failure_in_mid_stream(server, engine):
    engine.fail(faults.Die(after=2))
    messages = [{"role": "user", "content": "Hi"}]

    with pytest.raises(openai.APIError, match="The reply was cut off"):
        list(server.openai().chat.completions.create(model="any", messages=messages, stream=True))


def test_errors_as_text_turns_only_kobolds_refusals_into_replies(make_server, engine):
    server = make_server(engine, errors_as_text=True, auth_required=True)

    for api in ("kobold", "kobold-sse"):
        result = generate(server, api)
        assert (result.status, result.complete) == (200, True)
        assert result.text.startswith("[Error 401: ")
        assert "error" not in result.body  # with that key, SillyTavern shows nothing
        assert row_of(server, result)["status"] == 401
    assert generate(server, "chat").status == generate(server, "completions").status == 401


def test_with_streaming_off_streams_are_told_why_and_the_rest_is_served(make_server, engine):
    server = make_server(engine, enable_streaming=False)

    for api in STREAMING_APIS:
        result = generate(server, api)
        assert "Streaming is disabled" in result.shown
        assert (result.status, result.complete) == (101 if api == "websocket" else 400, True)
    assert {generate(server, api).text for api in BLOCKING_APIS} == {words(5)}
