"""Every recorded request of the Anthropic, Responses and Ollama clients is served."""

import json
from itertools import pairwise

import pytest

from tests.support.dialects import Exchange
from tests.support.engine import words
from tests.support.recordings import dialect_requests
from tests.support.sharing import shared_server

pytestmark = pytest.mark.xdist_group("recorded_dialects")
engine, server = shared_server({"length": 4, "system_must_be_first": True})

REQUESTS = dialect_requests()
DIALECTS = {
    "/v1/messages": "anthropic",
    "/v1/responses": "responses",
    "/api/chat": "ollama",
    "/api/generate": "ollama",
}
REFUSED = {
    "anthropic-tool-runner-thread-continue": (
        "details",
        {"error_code": "thread_unsupported_request"},
    ),
    "responses-previous-id": ("param", "previous_response_id"),
}
# tests/system/test_retrieval.py replays these.
RETRIEVAL = [name for name in REQUESTS if "embed" in name or "rerank" in name]
GENERATIONS = [
    name
    for name, recorded in REQUESTS.items()
    if recorded["path"] in DIALECTS and name not in (*REFUSED, "ollama-generate-load")
]
QUESTIONS = {  # and a field of the answer to each
    "anthropic-count-tokens": "input_tokens",
    "anthropic-count-tokens-beta": "input_tokens",
    "anthropic-models": "last_id",
    "responses-input-tokens": "input_tokens",
    "ollama-generate-load": "done",
    "ollama-tags": "models",
    "ollama-ps": None,
    "ollama-show": "model_info",
}


def replay(server, name):
    method, path, headers, body = map(REQUESTS[name].get, ("method", "path", "headers", "body"))
    return server.request(method, path, headers=headers, data=body and json.dumps(body))


def test_no_recording_is_left_out():
    assert sorted([*GENERATIONS, *REFUSED, *QUESTIONS, *RETRIEVAL]) == sorted(REQUESTS)
    assert (len(REQUESTS), len(RETRIEVAL)) == (54, 7)
    assert {name for name in REQUESTS if "expect" in REQUESTS[name]} == set(REFUSED)


@pytest.mark.parametrize("name", GENERATIONS)
def test_a_recorded_generation_gets_its_reply(server, engine, name):
    path, body, headers = map(REQUESTS[name].get, ("path", "body", "headers"))

    answer = Exchange(server, DIALECTS[path], path, body, headers).finish()

    assert (answer.status, answer.text, answer.error) == (200, words(4), None)
    sent = engine.last.body
    messages = sent.get("messages", [])
    roles = [message["role"] for message in messages if message["role"] != "tool"]
    assert all(one != other for one, other in pairwise(roles))
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    results = [message["tool_call_id"] for message in messages if message["role"] == "tool"]
    assert [call["id"] for call in calls] == results
    assert all(isinstance(json.loads(call["function"]["arguments"]), dict) for call in calls)
    for mark in ("iVBORw0KGgo", "Check the timetable.", "When does the ferry leave?"):
        assert (mark in json.dumps(sent)) == (mark in json.dumps(body))


@pytest.mark.parametrize("name", REFUSED)
def test_a_request_that_needs_stored_state_is_refused_by_name(server, engine, name):
    response = replay(server, name)

    field, value = REFUSED[name]
    assert (response.status_code, response.json()["error"][field]) == (400, value)
    assert not engine.generations


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_recorded_question_is_answered_without_generating(server, engine, name):
    response = replay(server, name)

    assert (response.status_code, engine.generations) == (200, [])
    assert (
        response.json()[QUESTIONS[name]] if QUESTIONS[name] else response.json() == {"models": []}
    )
