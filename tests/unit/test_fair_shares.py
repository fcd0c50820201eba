"""Who goes next, on the real scripts with simulated time."""

import heapq
import random
from collections import Counter

import pytest

from tests.support.queueing import Process

ONE_SLOT = (("gpu", 1),)


@pytest.fixture
def process(real_redis):
    return Process(real_redis)


def serve(process, count, cost=lambda ticket: ticket.cost, after=lambda ticket: None):
    """Run tickets, each for as long as its true cost. Returns them in the order they started."""
    started = process.running
    ends = sorted((cost(ticket), ticket.id, ticket) for ticket in started)
    while ends and len(started) < count:
        now, _, ticket = heapq.heappop(ends)
        for granted in process.release(ticket, cost(ticket)):
            started.append(granted)
            heapq.heappush(ends, (now + cost(granted), granted.id, granted))
        after(ticket)
    return started


def test_priority_comes_first_and_then_arrival(process):
    process.add("running", ONE_SLOT)
    for client, priority in (("c", 9999), ("b", 100), ("a", 9999), ("z", 0), ("c", 9999)):
        process.add(client, ONE_SLOT, priority=priority)

    assert [ticket.client for ticket in serve(process, 6)][1:] == ["z", "b", "c", "a", "c"]


def test_one_clients_requests_keep_their_order_whatever_they_cost(process):
    tickets = [process.add("hog", cost=cost) for cost in (900, 5, 70, 1, 3000, 2, 40)]

    assert serve(process, 7, cost=lambda ticket: 10) == tickets


@pytest.mark.parametrize("estimates", [[100] * 42, [20000] * 12 + [10] * 30])
def test_a_newcomer_is_not_kept_behind_a_hog(process, estimates):
    for estimate in estimates:
        process.add("hog", cost=estimate)
    serve(process, 12, cost=lambda ticket: 100)

    newcomer = process.add("newcomer", cost=100)

    assert serve(process, 40, cost=lambda ticket: 100).index(newcomer) == 2  # the two running


@pytest.mark.parametrize("backlog", [3, 600])
@pytest.mark.parametrize("estimated", [True, False])
def test_backlogged_clients_share_tokens_equally(process, backlog, estimated):
    true_cost = {"short": 100, "long": 1000}

    def add(client):
        process.add(client, cost=true_cost[client] if estimated else 1100)

    for client in ["long"] * backlog + ["short"] * backlog:
        add(client)
    served = serve(process, 550, lambda it: true_cost[it.client], lambda it: add(it.client))

    tokens = Counter()
    for ticket in served:
        tokens[ticket.client] += true_cost[ticket.client]
    assert tokens["long"] == pytest.approx(tokens["short"], rel=0.1)


def test_idle_time_banks_no_credit(process):
    process.release(process.add("idle", cost=100))
    for _ in range(120):
        process.add("busy", cost=100)
    serve(process, 100)

    for _ in range(20):
        process.add("idle", cost=100)

    turns = Counter(ticket.client for ticket in serve(process, 22)[2:])
    assert turns["idle"] <= 12


def test_a_stream_of_newcomers_does_not_starve_a_regular(process):
    for _ in range(10):
        process.add("regular", cost=100)
    addresses = (f"new-{number}" for number in range(1000))
    for _ in range(5):
        process.add(next(addresses), cost=100)

    served = serve(process, 120, after=lambda _: process.add(next(addresses), cost=100))

    assert sum(ticket.client == "regular" for ticket in served) == 10


def test_a_busy_model_does_not_block_an_idle_one(process):
    for _ in range(5):
        process.add("hog", ONE_SLOT, model="busy", priority=0)

    other = process.ticket("other", [("spare", 1)], model="idle")

    assert process.admit(other, waiting=0).name == "running"


def test_a_flood_does_not_fill_the_queue_for_a_better_priority(process):
    verdicts = [process.admit(process.ticket(f"c{n}"), waiting=3).name for n in range(6)]

    assert verdicts == ["running"] * 2 + ["waiting"] * 3 + ["waiting_full"]
    assert process.admit(process.ticket("member", priority=100), waiting=3)[:2] == ("waiting", 1)


def test_positions_foretell_the_order_of_service(process):
    rng = random.Random(1)
    process.add("running", ONE_SLOT)
    for _ in range(60):
        client = rng.choice("abcd")
        priority = 5 if client == "a" else 9999
        process.add(client, ONE_SLOT, cost=rng.randrange(1, 900), priority=priority)

    positions = process.queue.snapshot([], positions=True).positions

    assert [positions[ticket.id] for ticket in serve(process, 61)[1:]] == list(range(1, 61))


def test_a_request_takes_as_many_commands_in_a_long_queue_as_in_a_short_one(process):
    def commands_with(waiting):
        while len(process.tickets) < waiting + 2:
            process.add(f"client-{len(process.tickets)}")
        before = process.redis.info("stats")["total_commands_processed"]
        process.add(f"new-{waiting}")
        process.release(process.running[0])
        process.queue.beat({})
        process.queue.snapshot(["gpu"], positions=True)
        return process.redis.info("stats")["total_commands_processed"] - before

    commands_with(10)  # loads the scripts
    assert commands_with(100) == commands_with(3000)


def test_users_behind_one_key_get_the_same_tokens_and_the_key_no_more(process):
    process.add("running", ONE_SLOT)
    for user, cost, count in (("long", 500, 20), ("short", 50, 200), ("usual", 100, 100)):
        for _ in range(count):
            process.add("bot", ONE_SLOT, user=user, cost=cost)
    for _ in range(150):
        process.add("member", ONE_SLOT, cost=100)

    tokens = Counter()
    for ticket in serve(process, 220)[1:]:
        tokens[ticket.user or ticket.client] += ticket.cost

    users = [tokens[user] for user in ("long", "short", "usual")]
    assert max(users) - min(users) <= 500
    assert abs(sum(users) - tokens["member"]) <= 500


def test_a_new_user_is_not_kept_behind_another_of_the_same_key(process):
    for _ in range(20):
        process.add("bot", ONE_SLOT, user="hog", cost=100)
    process.wait(5)
    process.add("bot", ONE_SLOT, user="new", cost=100)

    assert [ticket.user for ticket in serve(process, 4)] == ["hog", "hog", "new", "hog"]
