"""What the cluster knows of a backend's health and name, on the real scripts."""

import pytest

from llm_server.queue.backends import Declaration
from tests.support.queueing import Process

FAILING, POOL = [("failing", 4)], [("failing", 4), ("sound", 1)]


@pytest.fixture
def process(real_redis):
    return Process(real_redis)


def test_a_last_resort_does_not_end_anothers_trial(process):
    process.queue.judge("failing", "failed")
    process.add("a", POOL)
    trial, waiting = process.add("b", POOL), process.add("c", POOL)
    assert process.wait(3) == [trial]

    last_resort = process.add("d", FAILING, model="other")

    assert last_resort.backend == "failing"
    assert process.release(last_resort) == []
    assert process.release(trial) == [waiting]


@pytest.mark.parametrize("delay", [1, 60])
def test_a_renamed_backend_keeps_what_was_learned_however_late_a_node_reads_the_edit(
    process, delay
):
    queue, edit = process.queue, Declaration("new", 16, learns=True, former_id="old")
    queue.declare([Declaration("old", 16, learns=True)])
    queue.learn("old", 3, b"{}", None, 0)
    process.measure("old", 0.02)
    queue.declare([edit])

    process.clock.advance(delay)
    queue.declare([edit])

    standing = queue.survey(["new"]).standings["new"]
    assert (standing.learned_slots, standing.tokens_per_second) == (3, pytest.approx(50))
