"""What the cluster knows of a backend's health and name, on the real scripts."""

import pytest

from llm_server.queue.backends import Registration
from tests.support.queueing import Process

FAILING, POOL = [("failing", 4)], [("failing", 4), ("sound", 1)]


@pytest.fixture
def process(real_redis):
    return Process(real_redis)


def test_a_last_resort_does_not_end_anothers_trial(process):
    process.queue.report_health("failing", "failed")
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
    queue, edit = process.queue, Registration("new", 16, learns=True, former_id="old")
    queue.register_backends([Registration("old", 16, learns=True)])
    queue.learn("old", 3, b"{}", None, 0)
    process.measure("old", 0.02)
    queue.register_backends([edit])

    process.clock.advance(delay)
    queue.register_backends([edit])

    standing = queue.snapshot(["new"]).backend_stats["new"]
    assert (standing.learned_slots, standing.tokens_per_second) == (3, pytest.approx(50))
