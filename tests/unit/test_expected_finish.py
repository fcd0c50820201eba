"""Where a request runs and what it waits for, on the real scripts with simulated engines."""

import random
from collections import Counter

import pytest

from llm_server.queue.backends import Registration
from tests.support.queueing import Engine, Fleet


def share_of(backend, turns):
    return sum(turn.ticket.backend == backend for turn in turns) / len(turns)


def fast_and_slow(redis, slots=2):
    """A reply of 50 tokens takes 1 s on the one, and 10 s on the other."""
    fleet = Fleet(redis, slow=Engine(slots, 0.2, 1e-3), fast=Engine(slots, 0.02, 1e-4))
    for name, engine in fleet.engines.items():
        fleet.process.measure(name, engine.step, engine.prefill)
    return fleet


def cache_on(fleet, backend, chat, prompt):
    process = fleet.process
    process.release(
        process.add("caching", [(backend, 1)], model="other", prompt=prompt, prefix_hashes=[chat])
    )
    fleet.engines[backend].cache[chat] = prompt


def two_homes(redis):
    """Both are busy: `left` for 2 s and `right` for 20 s. Each has one chat cached."""
    fleet = Fleet(redis, left=Engine(1), right=Engine(1))
    for name in fleet.engines:
        fleet.process.measure(name, 0.02)
        cache_on(fleet, name, chat=name, prompt=5000)
    for name, reply in (("left", 100), ("right", 1000)):
        assert fleet.send(name, 5000, reply, chat=name, model="other").ticket.backend == name
    return fleet


def test_a_new_backend_is_used_until_it_proves_slow(real_redis):
    fleet = Fleet(real_redis, slow=Engine(2, 0.2), fast=Engine(2, 0.02))
    for client in "abc":
        fleet.keep_sending(client, pause=0.5)

    assert share_of("slow", fleet.turns) > 0
    fleet.run(15)
    assert share_of("slow", fleet.run(30)) == 0


def test_a_short_wait_for_a_fast_backend_beats_a_free_slow_one(real_redis):
    fleet = fast_and_slow(real_redis)
    turns = [fleet.send(client) for client in "abcde"]

    fleet.run(3)

    assert share_of("fast", turns) == 1


@pytest.mark.parametrize("clients", [150, 1])
def test_a_long_queue_uses_the_slow_backend_at_once(real_redis, clients):
    fleet = fast_and_slow(real_redis, slots=8)  # so that the first 16 in line would rather wait

    for number in range(150):
        fleet.send(f"client-{number % clients}")

    assert Counter(turn.ticket.backend for turn in fleet.turns) == {"fast": 8, "slow": 8}


@pytest.mark.parametrize(("max_pass_seconds", "waited"), [(30, 2 + 4 * 2.1 / 2), (1, 1)])
def test_nobody_starves_for_a_fast_backend_that_stays_full(real_redis, max_pass_seconds, waited):
    fleet = fast_and_slow(real_redis)  # where a request has so far held its slot for 2.1 s
    for client in "ab":
        fleet.send(client, reply=10_000)
    turn = fleet.send("c", max_pass_seconds=max_pass_seconds)

    fleet.run(10)

    assert turn.ticket.backend == "slow"
    assert waited <= turn.waited <= waited + Fleet.SCHEDULE_SECONDS


def test_a_request_whose_backend_failed_takes_any_slot(real_redis):
    fleet = fast_and_slow(real_redis, slots=1)
    fleet.send("a")
    waiting = fleet.send("b").ticket
    failed = fleet.process.add("c", [("other", 1)], prompt=100, reply=50)

    assert fleet.process.replace(failed, waiting.backends).backend == "slow"


def test_a_slow_backend_is_tried_now_and_then(real_redis):
    fleet = fast_and_slow(real_redis)
    fleet.keep_sending("a", pause=3)

    turns = fleet.run(900)

    # A try loses 9 s, so it is due every 270 s.
    assert sum(turn.ticket.backend == "slow" for turn in turns) == 3


def test_a_chat_that_is_taken_for_a_try_keeps_its_home(real_redis):
    fleet = Fleet(real_redis, home=Engine(2), other=Engine(2))
    fleet.keep_sending("a", prompt=3000, chat="a")

    backends = [turn.ticket.backend for turn in fleet.run(60)]

    assert backends.count("other") == 1 and backends[-1] == "home"


def test_a_backend_that_has_recovered_wins_back_its_traffic(real_redis):
    fleet = fast_and_slow(real_redis)
    for client in "abcd":
        fleet.keep_sending(client, pause=3)
    assert share_of("slow", fleet.run(30)) == 0

    fleet.engines["slow"] = Engine(2, 0.02, 1e-4)
    fleet.clock.advance(270)
    fleet.run(10)

    assert share_of("slow", fleet.run(30)) >= 0.4


def test_a_chat_leaves_a_home_that_is_far_slower(real_redis):
    fleet = fast_and_slow(real_redis)
    cache_on(fleet, "slow", "chat", 200_000)  # 20 s to read again, to gain 9 s a turn

    assert fleet.send("a", 200_000, chat="chat").ticket.backend == "fast"


@pytest.mark.parametrize(("prompt", "backend"), [(40_000, "home"), (100, "other")])
def test_a_chat_waits_for_its_home_only_if_its_cache_is_worth_it(real_redis, prompt, backend):
    fleet = Fleet(real_redis, home=Engine(1), other=Engine(1))
    for name in fleet.engines:
        fleet.process.measure(name, 0.02)
    cache_on(fleet, "home", "a", prompt)
    visitor = fleet.process.add("visitor", [("home", 1)])

    ticket = fleet.send("a", prompt, chat="a").ticket
    fleet.process.release(visitor)

    assert ticket.backend == backend


def test_a_freed_slot_goes_to_the_chat_that_is_cached_there(real_redis):
    fleet = two_homes(real_redis)
    first, cached = fleet.send("first", 5000), fleet.send("second", 5000, chat="left")

    assert fleet.run(5) == [cached, first]


def test_a_cached_chat_does_not_pass_a_better_priority(real_redis):
    fleet = two_homes(real_redis)
    first, cached = fleet.send("first", 5000, priority=1), fleet.send("second", 5000, chat="left")

    assert fleet.run(5) == [first, cached]


@pytest.mark.parametrize(
    ("served", "is_running", "passes"),
    [(9000, False, True), (11000, False, False), (1, True, False)],
)
def test_a_cached_chat_passes_only_if_its_client_is_not_well_ahead(
    real_redis, served, is_running, passes
):
    fleet = two_homes(real_redis)
    first, _ = fleet.send("first", 5000), fleet.send("first", 5000)  # a backlog: no headroom
    earlier = fleet.process.add("second", [("elsewhere", 1)], cost=served)
    if not is_running:
        fleet.process.release(earlier)
    cached = fleet.send("second", 5000, chat="left")

    assert fleet.run(3)[0] is (cached if passes else first)


def test_a_backlogged_client_stops_waiting_for_its_home_once_it_falls_behind(real_redis):
    fleet = Fleet(real_redis, home=Engine(1), other=Engine(20))
    for name in fleet.engines:
        fleet.process.measure(name, 0.02)
    cache_on(fleet, "home", "chat", 100_000)
    fleet.process.add("visitor", [("home", 1)], model="other")
    choosy, _ = (fleet.send("choosy", 100_000, chat="chat") for _ in range(2))
    for _ in range(3):
        assert fleet.send("easy", 100_000, max_pass_seconds=0).ticket.backend
    assert not choosy.ticket.backend

    fleet.send("easy", 100_000, max_pass_seconds=0)

    assert choosy.ticket.backend == "other"


def test_nobody_starves_behind_cached_chats(real_redis):
    fleet = two_homes(real_redis)
    cold = fleet.send("cold", 5000)
    for number in range(12):
        fleet.send(f"warm-{number}", 5000, 25, chat="left")

    order = fleet.run(10)

    assert order.index(cold) > 0
    assert cold.waited < 2 + 2 + 0.6  # for the first slot, being passed, and the last to pass it


def test_the_hit_rate_stays_high_under_a_standing_queue(real_redis):
    fleet = Fleet(real_redis, **{name: Engine(4, chats=12) for name in "abc"})
    rng = random.Random(0)
    for client in map(str, range(27)):
        fleet.keep_sending(
            client, rng.random(), prompt=4000, reply=rng.randint(30, 50), chat=client
        )
    fleet.run(10)

    turns = fleet.run(25)

    assert sum(turn.waited > 0.1 for turn in turns) > 0.8 * len(turns)
    assert sum(turn.stats.cached > 0 for turn in turns) > 0.9 * len(turns)  # a third by chance
    assert len({turn.ticket.client for turn in turns}) == 27
    assert max(turn.waited for turn in turns) < 4


@pytest.mark.parametrize("homes", [("fast", "slow"), ("slow", "fast"), ("fast", "fast")])
def test_backlogged_clients_share_unequal_backends_equally(real_redis, homes):
    fleet = Fleet(real_redis, fast=Engine(3, 0.02, 2e-4), slow=Engine(3, 0.06, 6e-4))
    for client, home, size in zip(("short", "long"), homes, (1, 4), strict=True):
        for chat in (f"{client}-{number}" for number in range(10)):
            cache_on(fleet, home, chat, 1000 * size)
    for client, size in (("short", 1), ("long", 4)):
        for chat in (f"{client}-{number}" for number in range(10)):
            fleet.keep_sending(client, prompt=1000 * size, reply=25 * size, chat=chat)
    fleet.run(10)

    tokens = Counter()
    for turn in fleet.run(240):
        tokens[turn.ticket.client] += turn.ticket.cost - turn.stats.cached

    lead = 2 * 4200  # A client may pass another by two requests.
    assert abs(tokens["long"] - tokens["short"]) < lead + 0.1 * tokens["short"]


@pytest.mark.parametrize("clients", [10**6, 2])
def test_a_grant_takes_no_more_commands_in_a_long_queue(real_redis, clients):
    fleet = fast_and_slow(real_redis)
    process, backends = fleet.process, [("fast", 2), ("slow", 2), ("third", 2)]
    process.queue.register_backends([Registration("third", 2)])
    process.measure("third", 0.03)

    def add():
        number = len(process.tickets)
        process.add(
            f"c{number % clients}", backends, prompt=900, reply=50, prefix_hashes=[f"{number % 9}"]
        )

    def commands_with(waiting):
        while len(process.tickets) < waiting:
            add()
        before = process.redis.info("stats")["total_commands_processed"]
        for _ in range(12):
            add()
            assert process.release(process.running[0]) + process.wait(1, preempt_after=1)
        return process.redis.info("stats")["total_commands_processed"] - before

    assert commands_with(60) * 1.2 > commands_with(1000)
