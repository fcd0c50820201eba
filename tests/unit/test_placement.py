"""Conversations return to the backend that has their prefix, on the real scripts."""

import random
from collections import Counter, OrderedDict

import pytest

from llm_server.cluster.placement import conversation_marks
from llm_server.generation import Generation
from llm_server.queue.ticket import Release
from tests.support.queueing import Process

BLOCK = 64  # characters: about the 16 tokens of a vLLM block
CHATS, TURNS = 32, 10
FOUR = [(name, 8) for name in "abcd"]


class PrefixCache:
    """Least recently used, and as in vLLM a prompt's last blocks go first."""

    def __init__(self, capacity):
        self.capacity = capacity
        self.blocks = OrderedDict()

    def serve(self, text):
        blocks = [hash(text[:end]) for end in range(BLOCK, len(text) + 1, BLOCK)]
        hits = next(
            (at for at, block in enumerate(blocks) if block not in self.blocks), len(blocks)
        )
        for block in reversed(blocks):
            self.blocks[block] = None
            self.blocks.move_to_end(block)
        while len(self.blocks) > self.capacity:
            self.blocks.popitem(last=False)
        return Counter(hits=hits, blocks=len(blocks))


class Chats:
    def __init__(self, process, form, one_client=False):
        self.process, self.form, self.one_client = process, form, one_client
        self.random = random.Random(0)
        preset = self.prose(1000)
        self.turns = [[preset] for _ in range(CHATS)]

    def prose(self, length):
        return "".join(self.random.choices("abcdefgh ", k=length))

    def generation(self, chat):
        turns = self.turns[chat]
        if self.form == "chat":
            return Generation(messages=[{"role": "user", "content": turn} for turn in turns])
        return Generation(
            prompt="\n".join([*turns, "Bot:"]) if self.form == "lines" else "".join(turns)
        )

    def play_round(self, backends, at_once=8):
        """One more turn of each chat, in random order. Returns each chat's backend."""
        placed, running = {}, []
        for chat in self.random.sample(range(CHATS), CHATS):
            self.turns[chat].append(self.prose(400))
            client = "everyone" if self.one_client else f"user-{chat}"
            marks = conversation_marks(client, self.generation(chat))
            running.append(self.process.add(client, backends, marks=marks))
            placed[chat] = running[-1].backend
            if len(running) == at_once:
                self.process.release(running.pop(self.random.randrange(at_once)))
        for ticket in running:
            self.process.release(ticket)
        return placed


@pytest.mark.parametrize("form", ["chat", "lines", "one line"])
@pytest.mark.parametrize("one_client", [False, True])
def test_chats_that_share_a_preset_find_their_cache(real_redis, form, one_client):
    chats = Chats(Process(real_redis), form, one_client)
    a_third_of_the_chats = (1000 + CHATS // 3 * TURNS * 400) // BLOCK
    caches = {name: PrefixCache(a_third_of_the_chats) for name, _ in FOUR}
    counts, requests = Counter(), Counter()

    for _ in range(TURNS):
        for chat, backend in chats.play_round(FOUR).items():
            counts += caches[backend].serve("\n".join(chats.generation(chat).texts()))
            requests[backend] += 1

    hit_rate, busiest = counts["hits"] / counts["blocks"], max(requests.values()) / requests.total()
    print(f"hit rate {hit_rate:.1%}, busiest backend {busiest:.1%}")  # noqa: T201
    assert hit_rate >= 0.8
    assert busiest <= 0.45


def test_losing_or_adding_a_backend_moves_few_chats(real_redis):
    chats = Chats(Process(real_redis), "chat")

    first = chats.play_round(FOUR, at_once=4)
    after_loss = chats.play_round(FOUR[:3], at_once=4)
    after_adding = chats.play_round([*FOUR[:3], ("new", 8)], at_once=4)

    assert {first[chat] for chat in first if after_loss[chat] != first[chat]} == {"d"}
    assert after_adding == after_loss


def test_a_full_or_far_busier_home_is_passed_over(real_redis):
    process = Process(real_redis)

    def placements(slots, mark):
        backends = [(f"{mark}1", slots), (f"{mark}2", slots)]
        tickets = [process.add("c", backends, marks=[mark]) for _ in range(7)]
        return [ticket.backend == tickets[0].backend for ticket in tickets]

    assert placements(2, "small")[:4] == [True, True, False, False]
    assert placements(8, "large") == [True] * 5 + [False] * 2


def test_what_is_remembered_of_conversations_is_bounded(real_redis):
    process = Process(real_redis)

    for number in range(9000):
        process.queue.release(process.add(f"c{number}", FOUR, marks=[f"{number:x}"]).id, Release())

    keys = real_redis.client.keys()
    assert len(keys) < 10
    assert sum(real_redis.client.hlen(key) for key in keys if "homes" in key) < 8192
