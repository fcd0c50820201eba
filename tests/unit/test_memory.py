"""Which sessions get a backend's KV memory, on the real scripts."""

from functools import partial
from itertools import count

import pytest

from llm_server.queue.backends import Registration
from llm_server.queue.ticket import AttemptStats
from tests.support.queueing import Process

PREFILL = 1e-4
HOLD = 2  # of the 5 s that it takes to read 50,000 tokens
SESSION = 15_000  # Three fit.


class Gpus:
    def __init__(self, redis, *memories, slots=64, **told):
        self.process = Process(redis)
        self.backends = [(f"gpu{number}", slots) for number in range(len(memories))]
        for (name, _), memory in zip(self.backends, memories, strict=True):
            fields = {"is_own": True, "memory": memory} | told
            self.process.queue.register_backends([Registration(name, slots, **fields)])
            self.process.measure(name, 0.02, PREFILL)
        self._names = count(1)

    def open(self, client, prompt=SESSION, **fields):
        return self._send(client, [f"{next(self._names):x}"], prompt, **fields)

    def next_turn(self, last, growth=100, **fields):
        hashes = [f"{next(self._names):x}", *last.prefix_hashes]
        fields = {"priority": last.priority} | fields
        return self._send(last.client, hashes, last.prompt + growth, **fields)

    def _send(self, client, hashes, prompt, **fields):
        fields = {"max_memory_wait": 240, "reply": 50, "cost": prompt + 100} | fields
        ticket = self.process.add(
            client, self.backends, prompt=prompt, prefix_hashes=hashes, **fields
        )
        self.process.take_grants()
        self._read()
        return ticket

    def end(self, ticket, calls=True, cached=-1, first_token=None):
        first_token = first_token or ticket.prompt * PREFILL
        stats = AttemptStats(first_token, first_token + 1, 50, ticket.prompt, cached, calls)
        self.process.release(ticket, stats=stats)
        self._read()

    def wait(self, seconds, **options):
        self.process.wait(seconds, **options)
        self._read()

    def _read(self):
        """Slices are over at once."""
        done = set()
        while reading := [it for it in self.process.running if it.id not in done]:
            for ticket in reading:
                self.process.queue.end_reading(ticket.id, None)
                done.add(ticket.id)
            self.process.take_grants()

    def memory(self, name="gpu0"):
        return self.process.queue.snapshot([name]).backend_stats[name].memory


@pytest.fixture
def gpu(real_redis):
    return Gpus(real_redis, 50_000)


def fill(gpu, *clients, **fields):
    sessions = [gpu.open(client, **fields) for client in clients]
    assert all(session.backend for session in sessions)
    return sessions


def test_a_cold_session_waits_for_room_and_a_chat_or_a_warm_turn_does_not(gpu):
    ann, _, _ = fill(gpu, "ann", "ben", "cat")
    cold = gpu.open("ann")
    gpu.end(ann)

    assert gpu.open("eve", 2000).backend
    assert gpu.next_turn(ann).backend, "not even behind its own member's cold turn"
    assert not cold.backend
    assert gpu.memory()[::2] == (50_000, 3)
    assert gpu.memory().waiting == 1


@pytest.mark.parametrize(("calls", "seconds"), [(True, HOLD), (False, 0)])
def test_memory_is_held_for_a_tools_result_and_not_for_a_person(gpu, calls, seconds):
    ann, _, _ = fill(gpu, "ann", "ben", "cat")
    cold = gpu.open("dan")

    gpu.end(ann, calls)
    gpu.wait(max(seconds - 0.2, 0))
    assert bool(cold.backend) != calls
    gpu.wait(0.4)
    assert cold.backend


def test_memory_is_held_for_a_script_that_answers_at_once(gpu):
    ann, _, _ = fill(gpu, "ann", "ben", "cat")
    gpu.end(ann, calls=False)
    second = gpu.next_turn(ann)
    cold = gpu.open("dan")

    gpu.end(second, calls=False)

    assert not cold.backend


def test_an_opening_that_sessions_share_is_counted_once(gpu):
    assert fill(gpu, *["ann"] * 8, opening="a", opening_tokens=11_000)


def test_a_session_that_is_larger_than_the_room_beside_chats_still_runs(gpu):
    fill(gpu, *"abcdef", prompt=2000)

    assert gpu.open("ann", 49_000).backend


def test_a_first_session_goes_before_anyones_second(gpu):
    _, _, cat = fill(gpu, "ann", "ben", "cat")
    second, first = gpu.open("ann"), gpu.open("dan")

    gpu.end(cat, calls=False)

    assert (bool(first.backend), bool(second.backend)) == (True, False)


def test_small_sessions_do_not_pass_a_large_one_for_ever(gpu):
    ann, ben, _ = fill(gpu, "ann", "ben", "cat")
    large, small = gpu.open("dan", 30_000), gpu.open("eve", 10_000)

    gpu.end(ann, calls=False)
    assert not (large.backend or small.backend)
    gpu.end(ben, calls=False)
    assert large.backend


def test_members_share_the_memory_however_many_sessions_they_open(gpu):
    """Tools answer at once, so no session ever leaves by itself."""
    turns = {"hog": 0, "ann": 0, "ben": 0}
    sessions = [gpu.open(client) for client in ["hog"] * 6 + ["ann", "ben"]]
    since, longest = [0] * len(sessions), 0
    for second in range(1, 201):
        gpu.wait(1)
        for at, turn in enumerate(sessions):
            if turn.backend:
                gpu.end(turn, first_token=0.05)
                turns[turn.client] += 1
                sessions[at], since[at] = gpu.next_turn(turn, growth=1), second
            longest = max(longest, second - since[at])

    assert min(turns.values()) > 0.6 * max(turns.values()), turns
    assert sum(turns.values()) > 0.8 * 3 * 200
    assert longest <= 12 * HOLD + 2


def test_a_better_priority_takes_idle_memory_at_once_and_the_worse_then_waits(gpu):
    sessions = fill(gpu, "ann", "ben", "cat")
    for session in sessions:
        gpu.end(session)

    assert gpu.open("admin", priority=0).backend
    assert [bool(gpu.next_turn(it).backend) for it in sessions] == [False, True, True]


def test_only_a_worse_priority_is_paused_for_memory_and_never_a_chat(gpu):
    gpu.open("eve", 2000, pause_cost="nothing")
    gpu.wait(1)
    sessions = fill(gpu, "ann", "ben", "cat", pause_cost="nothing")
    gpu.open("dan")
    gpu.wait(16, preempt_after=15)
    assert gpu.process.asked_to_pause == []

    gpu.open("admin", priority=0)
    gpu.wait(2, preempt_after=1)

    assert gpu.process.asked_to_pause == [(sessions[0], False)]


def test_waiting_for_memory_has_a_bound_that_the_estimate_keeps_to(gpu):
    fill(gpu, "ann", "ben", "cat", priority=0)
    cold = gpu.open("dan")
    snapshot = gpu.process.queue.snapshot(["gpu0"], positions=True)

    gpu.wait(10 * HOLD)
    assert not cold.backend
    gpu.wait(2 * HOLD)
    assert cold.backend
    assert 1 <= snapshot.held[cold.id].wait(99) <= 12 * HOLD + 0.1


def test_a_session_goes_where_there_is_room_and_returns_there(real_redis):
    gpus = Gpus(real_redis, 50_000, 20_000)
    sessions = fill(gpus, "ann", "ben", "cat", "dan")
    for session in sessions:
        gpus.end(session)

    assert sorted(it.backend for it in sessions) == ["gpu0"] * 3 + ["gpu1"]
    assert [gpus.next_turn(it).backend for it in sessions] == [it.backend for it in sessions]
    assert not gpus.open("eve").backend


def test_a_clients_own_id_finds_a_session_whose_history_was_rewritten(gpu):
    ann = gpu.open("ann", session_hash="s1")
    fill(gpu, "ben", "cat")
    gpu.end(ann)

    compacted, sub_agent = (gpu.open("ann", session_hash="s1") for _ in range(2))

    assert (bool(compacted.backend), bool(sub_agent.backend)) == (True, False)


def test_where_a_slot_holds_one_prompt_as_many_sessions_stay_as_there_are_slots(real_redis):
    gpu = Gpus(real_redis, 64_000, slots=2, slot_memory=32_000)
    for session in fill(gpu, "ann", "ben", prompt=5000):
        gpu.end(session)

    assert not gpu.open("cat", 5000).backend
    assert gpu.open("dan", 500).backend


def test_a_lent_or_paid_backend_holds_nobody_back(real_redis):
    assert fill(Gpus(real_redis, 50_000, is_own=False), *"abcdef")


@pytest.mark.parametrize("reports", [True, False], ids=["by its count", "by time"])
def test_memory_that_is_not_told_is_learned_from_cold_turns(real_redis, reports):
    gpu, cached = Gpus(real_redis, 0), []  # The engine has room for three.
    sessions = [gpu.open(client) for client in "abcdef"]
    for _ in range(60):
        gpu.wait(1)
        for at, turn in enumerate(sessions):
            if turn.backend:
                hit = (turn.prompt - 10) * (at in cached)
                cached = [*(it for it in cached if it != at), at][-3:]
                seconds = 0.02 + (turn.prompt - hit) * PREFILL
                gpu.end(turn, cached=hit if reports else -1, first_token=seconds)
                sessions[at] = gpu.next_turn(turn, growth=1)

    assert 0.9 * 3 * SESSION < gpu.memory().size < 4 * SESSION


def test_an_engine_that_keeps_no_prompts_is_not_managed(real_redis):
    gpu = Gpus(real_redis, 0)
    turn = gpu.open("ann")
    for _ in range(4):
        gpu.end(turn, cached=0)
        turn = gpu.next_turn(turn)

    assert gpu.memory() is None
    assert fill(gpu, *"bcdefg")


def admit(gpu, client, prompt, earlier=()):
    """Leaves its slices unread. Returns the queue's answer and the ticket."""
    fields = {"prompt": prompt, "prefix_hashes": [client, *earlier], "max_memory_wait": 240}
    ticket = gpu.process.ticket(client, gpu.backends, **fields)
    return gpu.process.admit(ticket), ticket


def test_one_long_prompt_is_read_at_a_time_and_only_beside_others(real_redis):
    gpu = Gpus(real_redis, 500_000)
    process = gpu.process

    alone, sliced, behind, chat = map(partial(admit, gpu), "abcd", (80_000, 80_000, 80_000, 2000))

    assert [list(it[0].slices) for it in (alone, sliced, chat)] == [[], [0, 5000], []]
    assert (behind[0].name, chat[0].name) == ("waiting", "running")
    process.queue.end_reading(sliced[1].id, True)
    assert process.take_grants() == [behind[1]]


def test_a_reader_knows_how_many_people_are_being_answered_beside_it(real_redis):
    gpu = Gpus(real_redis, 500_000)
    gpu.end(agent := gpu.open("agent", 40_000))
    gpu.end(person := gpu.open("person", 40_000), calls=False)
    gpu.wait(60)
    gpu.next_turn(agent)
    reader, people_beside = gpu.open("reader", 80_000), gpu.process.queue.end_slice

    assert people_beside(reader.id) == 0
    replies = [gpu.next_turn(person), gpu.open("chat", 500)]
    assert people_beside(reader.id) == 2
    for reply in replies:
        gpu.process.release(reply)
    assert (people_beside(reader.id), people_beside("gone")) == (0, 0)


def test_a_long_chat_and_a_warm_turn_are_sliced_beside_the_reader_and_do_not_wait(real_redis):
    gpu = Gpus(real_redis, 500_000)
    gpu.end(last := gpu.open("agent", 80_000))
    admit(gpu, "reader", 80_000)

    chat, _ = admit(gpu, "ann", 12_000)
    turn, _ = admit(gpu, "agent", 89_000, last.prefix_hashes)

    assert (chat.slices[0], turn.slices[0]) == (0, 80_000)


@pytest.mark.parametrize("prompt", [16_000, 80_000], ids=["a long chat", "a session"])
def test_a_prompt_that_was_left_during_its_slices_is_sliced_on_from_there(real_redis, prompt):
    gpu = Gpus(real_redis, 500_000)
    gpu.open("chat", 500)
    first, ticket = admit(gpu, "ann", prompt)
    for _ in range(3):
        gpu.process.queue.end_slice(ticket.id)
    gpu.process.release(ticket)

    again, _ = admit(gpu, "ann", prompt)

    assert again.slices[0] == 3 * first.slices[1]


def test_a_share_is_charged_only_for_the_tokens_that_were_read(real_redis):
    gpu = Gpus(real_redis, 500_000, slots=1)
    agent = gpu.open("agent", 10_000)
    gpu.end(agent)
    warm = gpu.next_turn(agent)
    reader, third = gpu.open("reader", 2000), gpu.next_turn(warm)
    further = gpu.open("reader", 2000)
    gpu.end(warm)
    gpu.end(reader)

    assert (bool(third.backend), bool(further.backend)) == (True, False)
