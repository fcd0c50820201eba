"""When a trouble and its end are told, on the real script with simulated time."""

import pytest

from llm_server.background.alerts import Alert
from tests.support.queueing import Process

DOWN = {"gpu": Alert("Down.", "Up.")}


@pytest.fixture
def watch(real_redis):
    """Two processes look once a second. Gives what either is to tell, and after how long."""
    processes = [Process(real_redis) for _ in range(2)]

    def watch(seconds, troubles, others=None):
        told = []
        for second in range(seconds):
            for process, seen in zip(
                processes, (troubles, troubles if others is None else others), strict=True
            ):
                told += [(second, line) for line in process.store.alerts(seen)]
            processes[0].clock.advance(1)
        return told

    return watch


def test_a_trouble_and_its_end_are_each_told_once(watch):
    assert watch(100, DOWN) == [(5, "Down.")]
    assert watch(100, {}) == [(7, "Up.")]


def test_a_blip_is_not_told(watch):
    assert watch(4, DOWN) + watch(20, {}) + watch(4, DOWN) + watch(20, {}) == []


def test_a_trouble_that_one_process_alone_sees_is_not_over(watch):
    assert watch(60, DOWN, others={}) == [(5, "Down.")]


def test_flapping_does_not_flood_and_is_forgotten(watch):
    told = [line for _ in range(20) for _, line in watch(10, DOWN) + watch(20, {})]

    assert told[:4] == ["Down.", "Up."] * 2
    assert [line.partition(",")[0] for line in told[4:]] == ["Down. This keeps happening"]
    assert watch(900, {}) == [(279, "Up.")]
    assert watch(10, DOWN) + watch(10, {}) == [(5, "Down."), (7, "Up.")]
