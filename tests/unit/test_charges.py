"""What a request cost: an engine's count stands as far as it can be true."""

import time

import pytest

from llm_server.accounts.quotas import Quotas
from llm_server.database.connection import DatabaseError
from llm_server.database.usage import DAY, Totals, day_of
from llm_server.generation import Delta, Generation
from llm_server.queue.connection import RedisClient
from llm_server.queue.priority_queue import PriorityQueue
from llm_server.text.fitting import max_prompt_tokens
from llm_server.text.reply import Reply

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize(
    ("generation", "bound"),
    [
        (Generation(prompt="é" * 100), 200 + 2),
        (Generation(messages=[user("a" * 50), user("b" * 50)]), 100 + 256 + 2 * 16),
        (Generation(messages=[user([{"type": "text", "text": "a"}, IMAGE])]), 1 + 256 + 16 + 4096),
    ],
    ids=["bytes", "messages", "images"],
)
def test_a_prompt_is_bounded_by_its_bytes(generation, bound):
    assert max_prompt_tokens(generation) == bound


def charged(reported, *, n=1, chunks=4, text=" w"):
    reply = Reply(Generation(prompt="Hello", max_tokens=50, n=n))
    reply.begin_attempt()
    for index in range(n):
        for _ in range(chunks):
            reply.add(Delta(text=text, index=index))
        reply.add(Delta("", index=index, finish_reason="stop"))
    reply.add(Delta("", usage={"completion_tokens": reported}))
    return reply.finish().usage.output


@pytest.mark.parametrize("n", [1, 8])
def test_a_replys_count_stands_up_to_max_tokens_a_choice(n):
    assert charged(50 * n, n=n) == 50 * n
    assert charged(50 * n + 1, n=n) == 4 * n


@pytest.mark.parametrize("nonsense", [None, 0, -5, 10**9, 10**30, "7", 2.5, [7], True])
def test_a_count_that_makes_no_sense_is_estimated(nonsense):
    assert charged(nonsense) == 4


@pytest.mark.parametrize("counts", ["each choice", "all choices"])
def test_a_running_count_is_charged_once_if_no_last_report_comes(counts):
    reply = Reply(Generation(prompt="Hello", max_tokens=250, n=8))
    reply.begin_attempt()

    for chunk in range(8 * 10):  # of two tokens each
        made = 2 * (chunk + 1 if counts == "all choices" else chunk // 8 + 1)
        reply.add(Delta(" a b", index=chunk % 8, usage={"completion_tokens": made}))

    assert reply.tokens == 8 * 10 * 2


def test_an_estimate_is_never_above_max_tokens():
    assert charged(None, text="word " * 100) == 50


class NoDatabase:
    def run(self, *arguments):
        raise DatabaseError(OSError("away"))


def test_a_charge_that_never_reached_the_database_ends_at_midnight(real_redis):
    queue = PriorityQueue(RedisClient(real_redis.url))
    Quotas(queue, NoDatabase()).seed("ann")

    queue.restore(charges=[("ann", "yesterday", 900, DAY, False), ("ann", "today", 7, 0, False)])

    use = queue.use_of("ann", day_of(time.time()))
    assert (use.uses, use.tokens_today) == (2, 7)


def test_without_redis_the_databases_totals_are_told(real_redis):
    class SomeDatabase:
        def run(self, *arguments):
            return {"ann": Totals(3, 70)}

    quotas = Quotas(PriorityQueue(RedisClient(real_redis.url)), SomeDatabase())
    real_redis.kill()

    assert quotas.use_of("ann") == (3, 70, 0, 0)
