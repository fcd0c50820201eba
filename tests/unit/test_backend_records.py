"""What the cluster knows of a backend's health and name, on the real scripts."""

import pytest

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
