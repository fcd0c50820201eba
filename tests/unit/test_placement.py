"""Conversations return to the backend that has their prefix, on the real scripts."""

import json
import random
from collections import Counter, OrderedDict

import pytest

from llm_server.cluster.prefix_hashes import PromptHashes
from llm_server.generation import Generation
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
            hashes = PromptHashes(client, self.generation(chat)).prefixes()
            running.append(self.process.add(client, backends, prefix_hashes=hashes))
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


def in_form(form, turns):
    messages = [{"role": "user", "content": turn} for turn in turns]
    instruction = {"role": "system", "content": "Write the next reply, and stay in character. " * 3}
    replies = [it | {"role": "assistant"} for it in messages[1:]]
    reminder = {"role": "user", "content": f"A reminder for this turn alone: {turns[-1][:99]}"}
    return {
        "reminder": Generation(messages=[messages[0], *replies, reminder]),
        "chat": Generation(messages=messages),
        "closing instruction": Generation(messages=[*messages, instruction]),
        "lines": Generation(prompt="\n".join([*turns, "Bot:"])),
        "one line": Generation(prompt="".join(turns)),
    }[form]


def send(process, client, generation, backends):
    """Returns the ticket, as Redis had it once it was placed."""
    hashes = PromptHashes(client, generation)
    ticket = process.add(
        client,
        backends,
        prompt=len("".join(generation.texts())) // 4,
        prefix_hashes=hashes.prefixes(),
        suffix_hashes=hashes.suffixes(),
        prefix_profile=hashes.profile(),
    )
    stored = json.loads(process.redis.hget("llm:tickets", ticket.id))
    process.release(ticket)
    return stored


@pytest.mark.parametrize("form", ["chat", "closing instruction", "reminder", "lines", "one line"])
def test_a_chat_keeps_its_home_when_old_turns_are_dropped(real_redis, form):
    process = Process(real_redis)
    chats = Chats(process, form)
    histories = [[*turns, *(chats.prose(400) for _ in range(12))] for turns in chats.turns[:8]]
    homes = [send(process, "c", in_form(form, it), FOUR)["backend"] for it in histories]
    assert set(homes) == set("abcd")

    for _ in range(3):
        for history, home in chats.random.sample([*zip(histories, homes, strict=True)], 8):
            history[1:] = [*history[3:], chats.prose(400), chats.prose(400)]
            assert send(process, "c", in_form(form, history), FOUR).get("affinity") == home


def test_chats_that_end_in_the_same_few_words_are_not_taken_for_one(real_redis):
    process = Process(real_redis)
    chats = Chats(process, "chat")

    for turns in chats.turns[:4]:
        generation = in_form("chat", [*turns, chats.prose(400), "go on"])
        assert "affinity" not in send(process, "c", generation, FOUR)


@pytest.mark.parametrize(
    ("roles", "length", "is_same"),
    [
        (["system", "user", "assistant"], 100, True),
        (["system", "user", "assistant"], 5000, False),  # Most of that prompt is new.
        (["system", "assistant"], 100, False),  # Many chats begin with this card and greeting.
    ],
)
def test_a_chat_is_known_though_its_short_last_message_is_rewritten(
    real_redis, roles, length, is_same
):
    process = Process(real_redis)
    prose = Chats(process, "chat").prose
    history = [{"role": role, "content": prose(2000)} for role in roles]
    turns = [[*history, {"role": "user", "content": prose(length)}] for _ in range(2)]

    first, second = (send(process, "c", Generation(messages=it), FOUR) for it in turns)

    assert second["warm_tokens"] == (first["prompt"] if is_same else 0)


@pytest.mark.parametrize("card", [1000, 6000, 11000])
def test_only_what_stands_before_dropped_turns_counts_as_cached(real_redis, card):
    process = Process(real_redis)
    prose = Chats(process, "chat").prose
    history = [prose(card), *(prose(500) for _ in range((14000 - card) // 500))]
    send(process, "c", in_form("chat", history), FOUR)

    ticket = send(process, "c", in_form("chat", [history[0], *history[2:], prose(500)]), FOUR)

    assert ticket["warm_tokens"] == pytest.approx(card / 4, abs=ticket["prompt"] / 16)


@pytest.mark.parametrize("length", [200, 4095, 4096, 100_000])
def test_ladders_agree_as_far_as_their_prompts_do(length):
    def rungs(text):
        written = PromptHashes("", Generation(prompt=text)).profile()
        return [written[at : at + 3] for at in range(2, len(written), 3)]

    one, other = rungs("a" * length), rungs("a" * (length // 2) + "b" + "a" * ((length - 1) // 2))

    assert 8 <= len(one) <= 16
    agree = [rung == its for rung, its in zip(one, other, strict=True)]
    assert agree == sorted(agree, reverse=True)
    assert sum(agree) == pytest.approx(len(one) / 2, abs=1)


def test_what_is_remembered_of_conversations_is_bounded(real_redis):
    process, client = Process(real_redis), real_redis.client
    for name in ("llm:prefixes", "llm:suffixes"):
        for key, count in ((name, 4000), (f"{name}:old", 4096)):
            client.hset(key, mapping={f"{key}{number}": "0 a" for number in range(count)})

    for number in range(200):
        prefix_hashes = [f"{number:x}"]
        process.release(
            process.add(
                f"c{number}", FOUR, prefix_hashes=prefix_hashes, suffix_hashes=prefix_hashes
            )
        )

    assert len(client.keys()) < 12
    for name in ("llm:prefixes", "llm:suffixes"):
        assert client.hlen(name) + client.hlen(f"{name}:old") == 4200
    assert client.zcard("llm:active:m") < 40
