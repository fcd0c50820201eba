"""Which reply is asked to make way, and when, on the real scripts."""

import pytest

from llm_server.queue.backends import Registration
from tests.support.queueing import Process

AFTER = 15


@pytest.fixture
def process(real_redis):
    return Process(real_redis)


def add(process, client, slots=2, reply=300, prompt=0, **fields):
    fields = {"pause_cost": "nothing", "cost": prompt + 2 * reply} | fields
    return process.add(client, [("gpu", slots)], prompt=prompt, reply=reply, **fields)


def asked_after(process, seconds, preempt_after=AFTER):
    process.asked_to_pause.clear()
    process.wait(seconds, preempt_after)
    return [ticket for ticket, _ in process.asked_to_pause]


def test_the_longest_running_reply_of_a_worse_priority_is_paused_in_time(process):
    oldest, _ = add(process, "a"), add(process, "b")
    add(process, "member", priority=100)

    assert asked_after(process, AFTER - 1) == []
    assert asked_after(process, 2) == [oldest]


def test_a_paused_reply_makes_way_and_then_goes_on(process):
    running = add(process, "guest", slots=1)
    member = add(process, "member", slots=1, priority=100)
    later = add(process, "guest", slots=1)
    assert asked_after(process, AFTER + 1) == [running]

    rest = process.replace(running, paused=True, spent=100)

    assert process.take_grants() == [member]
    assert process.release(member) == [rest]
    assert process.release(rest) == [later]


def test_a_reply_that_is_not_pausable_is_passed_over(process):
    add(process, "a", pause_cost="refused")
    newer = add(process, "b")
    add(process, "member", priority=100)

    assert asked_after(process, AFTER + 1) == [newer]


def test_each_is_asked_once_and_has_a_moment_to_make_way(process):
    first, second = add(process, "a"), add(process, "b")
    add(process, "member", priority=100)

    assert asked_after(process, AFTER + 1) == [first]
    process.redis.persist("llm:pausing")  # however slowly this test runs
    assert asked_after(process, 0.2) == []
    assert asked_after(process, 1) == [second]
    assert asked_after(process, 1) == []


def test_pausing_can_be_turned_off(process):
    add(process, "guest", slots=1)
    add(process, "member", slots=1, priority=100)

    assert asked_after(process, 100, preempt_after=0) == []


@pytest.mark.parametrize(
    ("running", "is_paused"),
    [
        ({"reply": 5000}, True),
        ({"reply": 600}, True),
        ({"reply": 500}, False),
        ({"reply": 300, "prompt": 50_000}, False),
        ({"reply": 5000, "priority": 100}, False),
        ({"reply": 5000, "client": "waiter"}, False),
        ({"reply": 5000, "model": "other"}, False),
    ],
    ids=str,
)
def test_only_a_peer_who_is_far_ahead_is_paused(process, running, is_paused):
    ticket = add(process, slots=1, **{"client": "peer"} | running)
    add(process, "waiter", slots=1)

    assert asked_after(process, AFTER + 1) == [ticket] * is_paused


def test_a_client_with_two_more_replies_running_is_paused(process):
    oldest, _ = add(process, "hog", reply=100), add(process, "hog", reply=100)
    add(process, "member")

    assert asked_after(process, AFTER + 1) == [oldest]


def test_a_peers_reply_is_not_paused_while_it_is_young(process):
    first = add(process, "first", slots=1, pause_cost="refused")
    long = add(process, "peer", slots=1, reply=5000)
    add(process, "waiter", slots=1)
    process.wait(10)
    assert process.release(first) == [long]

    assert asked_after(process, 10) == []
    assert asked_after(process, 6) == [long]


def test_nothing_is_paused_for_a_slot_that_headroom_would_keep(process):
    add(process, "guest")
    add(process, "member", priority=100)
    process.release(add(process, "other member", priority=100))
    add(process, "member", priority=100)

    assert asked_after(process, AFTER + 1) == []


def test_nothing_is_paused_for_one_who_waits_by_choice(process):
    pool = [("fast", 1), ("slow", 1)]
    process.measure("fast", 0.02)
    process.measure("slow", 0.2)
    process.add("guest", pool, reply=300, pause_cost="nothing")
    member = process.add("member", pool, reply=300, priority=100)

    assert asked_after(process, 3, preempt_after=1) == []
    assert not member.backend


def test_the_newest_are_called_back_when_slots_turn_out_fewer(process):
    process.queue.register_backends([Registration("gpu", 5, learns=True)])
    tickets = [
        add(process, "a", pause_cost="refused" if number == 3 else "nothing") for number in range(5)
    ]

    process.queue.learn("gpu", 2, b"{}", None, surplus=3)

    assert process.take_grants() == []
    assert process.asked_to_pause == [(tickets[4], True), (tickets[2], True)]
