"""A refusal that is the request's fault, or that of a field of ours, harms no backend."""

import pytest

from tests.support.clients import APIS, OPENAI_APIS, generate
from tests.support.engine import tokenizer, words
from tests.support.engine.faults import ErrorEvent, Status
from tests.support.engine.flavours.compatible import DONE, sse
from tests.support.engine.wire import to_json
from tests.support.oddities import Raw, shared_fleet

pytestmark = pytest.mark.xdist_group("engine_refusals")
CONTEXT = 400
FLAVOURS = ("vllm", "llamacpp", "ollama", "sglang", "tabbyapi", "hosted")
FIELDS = ("stream_options", "stop", "max_tokens")
engines, server = shared_fleet(
    {
        **{name: {"flavour": name} for name in FLAVOURS},
        "blind": {"flavour": "llamacpp", "quirks": {"refuses_images": True}},
        "old-sglang": {"flavour": "sglang", "quirks": {"old_wording": True}},
        **{name: {"flavour": "hosted", "quirks": {"refused_fields": [name]}} for name in FIELDS},
        "terse": {"flavour": "hosted"},
    },
    probe_interval=600,
)

PICTURE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
STORY = " ".join(f"s{number}" for number in range(500))
WRONG = {"error": {"message": "That will not do.", "type": "invalid_request_error"}}


@pytest.mark.parametrize("api", ["chat", "chat-stream"])
def test_an_image_for_a_text_model_is_the_requests_fault(server, api):
    result = generate(server, api, PICTURE, model="blind")

    assert (result.status, "does not support images" in result.error) == (400, True)
    assert generate(server, api, model="blind").text == words(5)


@pytest.mark.parametrize(
    "fault",
    [
        Status(500, {"error": {"message": "image input is not supported", "type": "server_error"}}),
        Status(404, {"error": {"message": "No endpoints found that support image input"}}),
    ],
)
def test_so_it_is_where_the_engine_is_not_known(server, engines, fault):
    engines["hosted"].fail(fault, times=1)

    result = generate(server, "chat", PICTURE, model="hosted")

    assert (result.status, "image input" in result.error) == (400, True)
    assert generate(server, "chat", model="hosted").text == words(5)


PLACES = {
    "400": Status(400, WRONG),
    "422": Status(422, {"detail": [{"loc": ["body"], "msg": "That will not do."}]}),
    "500": Status(500, WRONG),
    "plain text": Status(400, "That will not do."),
    "a list": Status(400, [WRONG]),
    "200": Status(200, WRONG),
    "an event": ErrorEvent(0, "That will not do.", 400),
    "an event with no status": Raw(sse(WRONG) + DONE),
    "a line named error": Raw(b"error: %b\n\n%b" % (to_json(WRONG["error"]), DONE)),
    "an event named error": Raw(b"event: error\n" + sse(WRONG["error"]) + DONE),
}


@pytest.mark.parametrize("place", PLACES)
def test_the_requests_fault_is_a_400_wherever_it_stands(server, engines, place):
    engines["vllm"].fail(PLACES[place], times=len(APIS))

    results = [generate(server, api, model="vllm") for api in APIS]

    assert all("That will not do." in result.shown for result in results)
    assert {result.status for result in results} == {400, 101}
    assert generate(server, model="vllm").text == words(5)
    assert len(engines["vllm"].generations) == len(APIS) + 1


@pytest.mark.parametrize("model", [*FLAVOURS, "old-sglang"])
def test_too_long_in_the_engines_own_words(server, engines, model, monkeypatch):
    engine = engines[model]
    monkeypatch.setattr(engine, "context", CONTEXT)  # the server still believes in more

    for api in OPENAI_APIS:
        result = generate(server, api, STORY, model=model)
        assert (result.status, result.body["error"]["code"]) == (400, "context_length_exceeded")
    for api in ("kobold", "kobold-sse", "websocket"):
        assert generate(server, api, STORY, model=model, memory="Keep.\n").text == words(5)
        memory, kept = engine.last.prompt.split("\n")
        assert (memory, STORY.endswith(kept)) == ("Keep.", True)
        assert CONTEXT / 2 < tokenizer.count(kept) < CONTEXT


@pytest.mark.parametrize("field", FIELDS)
def test_a_field_of_ours_that_is_refused_is_left_out_from_then_on(server, engines, field):
    engine = engines[field]
    apis = ("chat", "chat-stream") if field == "max_tokens" else APIS

    def ask_on_each():
        return {generate(server, api, model=field, stop=[" w9"]).text for api in apis}

    assert ask_on_each() == {words(5)}
    assert 400 in [request.status for request in engine.requests]
    engine.reset()
    assert ask_on_each() == {words(5)}
    assert 400 not in [request.status for request in engine.requests]
    assert generate(server, "chat", model=field, stop=[" w2"]).text == words(2)


def test_a_refusal_that_only_mentions_a_field_teaches_nothing(server, engines):
    engine = engines["terse"]
    engine.fail(Status(400, message="Bad role in {'stream_options': {}}"), times=2)

    assert generate(server, "chat", model="terse").status == 400
    assert generate(server, "chat", model="terse").text == words(5)
    assert "stream_options" in engine.last.body


def test_a_field_may_be_refused_with_a_500(server, engines):
    engine = engines["llamacpp"]
    engine.fail(Status(500, message="Unsupported param: stream_options"), times=1)

    assert generate(server, "chat", model="llamacpp").text == words(5)
    assert "stream_options" not in engine.last.body
