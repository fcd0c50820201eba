"""The moderation service limits what we send it, so it is asked about each message once."""

import pytest

from tests.support.clients import generate
from tests.support.engine import Engine, Moderation
from tests.support.sharing import serving

pytestmark = pytest.mark.xdist_group("moderation-once")


@pytest.fixture(scope="module")
def moderation():
    with Moderation() as moderation:
        yield moderation


@pytest.fixture(scope="module")
def server(moderation):
    config = moderation.config(openai_moderation_action="block", openai_moderation_timeout=20)
    with Engine() as engine, serving(engine, **config) as server:
        yield server


def chat(server, *texts):
    return generate(server, "chat", messages=[{"role": "user", "content": it} for it in texts])


def test_a_growing_chat_sends_only_its_new_messages(server, moderation):
    moderation.requests.clear()
    turns = [f"Turn {number}" for number in range(7)]

    for length in (*range(1, 8), 7):
        assert chat(server, *turns[:length]).status == 200

    assert moderation.inputs == [[turn] for turn in turns]


def test_a_flagged_message_stays_flagged_while_the_service_fails(server, moderation, monkeypatch):
    assert "violence" in chat(server, "forbidden").error
    monkeypatch.setattr(moderation, "status", 429)

    assert "violence" in chat(server, "forbidden", "And more").error


def test_an_unchecked_request_is_checked_next_time(server, moderation, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(moderation, "status", 429)
        assert chat(server, "forbidden fruit").status == 503

    assert "violence" in chat(server, "forbidden fruit").error


def test_an_answer_that_leaves_messages_out_counts_as_unchecked(server, moderation, monkeypatch):
    monkeypatch.setattr("tests.support.engine.moderation._texts", lambda request: [])

    assert chat(server, "Left out").status == 503
