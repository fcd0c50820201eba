"""Prompt tokens that repeat the start of a member's own recent request count a tenth in quotas."""

import pytest

from tests.support.clients import generate
from tests.support.dialects import PATHS, ask, user
from tests.support.fleet import Admin
from tests.support.sharing import shared_server

engine, server = shared_server({"context": 32768}, workers=2)

STORY = " ".join(f"word{number}" for number in range(2000))
OTHER = " ".join(f"other{number}" for number in range(200))


def waived_share(server, answer):
    row = server.row_of(answer)
    return row["waived_tokens"] / row["prompt_tokens"]


@pytest.mark.parametrize("dialect", PATHS)
def test_a_history_is_charged_in_full_once_and_only_to_its_member(server, dialect):
    ann, ben = server.add_key(), server.add_key()
    longer = [user(STORY), {"role": "assistant", "content": "Oh."}, user(OTHER)]

    first, second = (ask(server, dialect, chat, key=ann) for chat in (longer[:1], longer))

    assert (
        waived_share(server, first)
        == waived_share(server, ask(server, dialect, longer, key=ben))
        == 0
    )
    assert server.row_of(second)["waived_tokens"] == int(
        0.9 * server.row_of(first)["prompt_tokens"]
    )


@pytest.mark.parametrize("api", ["kobold", "chat"])
def test_a_prompt_that_parts_from_an_earlier_one_is_waived_up_to_about_there(server, api):
    key = server.add_key()
    generate(server, api, f"{STORY} {OTHER}", key=key)

    same_start = generate(server, api, f"{STORY} and {OTHER}", key=key)
    same_end = generate(server, api, f"And {STORY} {OTHER}", key=key)

    assert 0.75 < waived_share(server, same_start) < 0.83
    assert waived_share(server, same_end) == 0


def test_an_hour_later_a_history_is_charged_in_full(server):
    key, redis = server.add_key(), server.redis()
    ask(server, "chat", STORY, key=key)
    for name in redis.keys("llm:prompts:*"):
        for field, value in redis.hgetall(name).items():
            sent_at, rest = value.split(" ", 1)
            redis.hset(name, field, f"{int(sent_at) - 3601} {rest}")

    assert waived_share(server, ask(server, "chat", STORY, key=key)) == 0


def test_a_request_that_was_not_charged_earns_no_discount(server, engine):
    key = server.add_key()
    assert ask(server, "chat", STORY, key=key, logprobs="many").status == 400

    assert waived_share(server, ask(server, "chat", STORY, key=key)) == 0


def test_every_report_has_the_tokens_and_the_charge(server):
    key = server.add_key(name="agent")
    rows = [server.row_of(ask(server, "chat", STORY, key=key)) for _ in range(2)]
    tokens = 2 * rows[0]["prompt_tokens"]
    charged = tokens + 2 * rows[0]["response_tokens"] - rows[1]["waived_tokens"]

    (reported,) = Admin(server).call("GET", "/usage?key=agent&by=tier")["rows"]
    printed = server.cli("usage", "--key", "agent", "--format", "csv").stdout

    assert (reported["prompt_tokens"], reported["charged_tokens"]) == (tokens, charged)
    assert printed.strip().endswith(f",{charged}")
