"""The last slots are kept from a hog while others are about, on the real scripts."""

import pytest

from tests.support.queueing import Process

GPU = (("gpu", 8),)


@pytest.fixture
def process(real_redis):
    return Process(real_redis)


def visit(process, count=1, backends=GPU, **fields):
    for number in range(count):
        process.release(process.add(f"member-{number}", backends, **fields))


def flood(process, backends=GPU, count=40, **fields):
    """Returns the backends of those that got a slot."""
    tickets = [process.add("hog", backends, **fields) for _ in range(count)]
    return [ticket.backend for ticket in tickets if ticket.backend]


def test_alone_a_client_gets_every_slot(process):
    process.release(process.add("hog", GPU))

    assert len(flood(process)) == 8


@pytest.mark.parametrize(
    ("slots", "members", "kept"), [(8, 1, 1), (8, 5, 3), (8, 30, 4), (32, 60, 6), (1, 3, 0)]
)
def test_slots_are_kept_for_active_members(process, slots, members, kept):
    backends = [("gpu", slots)]
    visit(process, members, backends)

    assert len(flood(process, backends)) == slots - kept
    arriving = [process.add(f"member-{number}", backends) for number in range(kept)]
    assert all(ticket.backend for ticket in arriving)


def test_a_hog_gives_slots_back_as_its_replies_end(process):
    flood(process)
    member = process.add("member", GPU)

    assert process.release(process.running[0]) == [member]
    assert process.release(member) == []
    assert [ticket.client for ticket in process.release(process.running[0])] == ["hog"]


def test_nothing_is_kept_for_a_client_with_a_backlog(process):
    for _ in range(20):
        process.add("hog", GPU)
        process.add("other hog", GPU)
    for _ in range(4):
        process.release(process.running[0])

    assert len(process.running) == 8


@pytest.mark.parametrize(("priority", "taken"), [(99, 7), (100, 7), (101, 8)])
def test_nothing_is_kept_for_a_worse_priority(process, priority, taken):
    visit(process, priority=priority)

    assert len(flood(process, priority=100)) == taken


def test_nothing_is_kept_for_users_of_another_model(process):
    visit(process, model="other")

    assert len(flood(process)) == 8


@pytest.mark.parametrize("model", ["m", "other"])
def test_a_worse_priority_does_not_take_what_is_kept_from_a_better_one(process, model):
    visit(process, priority=100)
    flood(process, priority=100)

    assert not process.add("guest", GPU, model=model).backend


def test_slots_are_kept_for_thirty_seconds(process):
    visit(process)
    flood(process)

    assert process.wait(29) == []
    assert len(process.wait(2)) == 1


def test_a_member_counts_as_active_all_through_a_long_reply(process):
    process.add("member", GPU)
    flood(process)

    assert process.wait(100) == []
    assert len(process.running) == 7


def test_some_of_what_is_kept_is_on_the_fastest_backend(process):
    pool = [("fast", 8), ("slow", 8)]
    process.measure("fast", 0.02)
    process.measure("slow", 0.2)
    visit(process, backends=pool)

    assert flood(process, pool, count=8, reply=50).count("fast") == 7
    assert process.add("member-0", pool, reply=50).backend == "fast"


def test_headroom_on_a_shared_backend_leaves_a_worse_priority_its_other_ones(process):
    process.measure("gpu", 0.02)
    process.measure("spare", 0.2)
    visit(process, priority=100)
    flood(process, priority=100)

    guest = process.add("guest", [*GPU, ("spare", 1)], model="other", reply=50)

    assert guest.backend == "spare"
