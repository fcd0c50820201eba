"""Slots and hit rates are learned from what a simulated engine says of its load."""

import pytest

from llm_server.cluster.slot_learning import MAX_SLOTS, Notes, learn_hit_rate, learn_slots
from llm_server.llm.base import Load

SAMPLE_SECONDS = 0.5


class Learner:
    def __init__(self, slots=16):
        self.slots, self.notes, self.now = slots, Notes(), 1000

    def sample(self, running, waiting, is_awaited=True):
        self.now += SAMPLE_SECONDS
        load = Load(running, waiting)
        self.slots = learn_slots(self.slots, load, is_awaited, self.notes, self.now)
        return self.slots

    def run(self, seconds, true_slots, demand=10**6):
        """Returns the slots after each sample."""
        history = []
        for _ in range(int(seconds / SAMPLE_SECONDS)):
            sent = min(demand, self.slots)
            running = min(sent, true_slots)
            history.append(self.sample(running, sent - running, demand > sent))
        return history


@pytest.mark.parametrize("true_slots", [1, 4, 15])
def test_slots_fall_to_what_the_engine_runs_within_two_seconds(true_slots):
    assert Learner().run(2, true_slots)[-1] == true_slots


@pytest.mark.parametrize("true_slots", [17, 100, 256])
def test_slots_rise_to_what_the_engine_runs_within_six_seconds(true_slots):
    assert Learner().run(6, true_slots)[-1] == true_slots


def test_slots_do_not_rise_without_end():
    assert Learner().run(30, 10**6)[-1] == MAX_SLOTS


def test_slots_do_not_rise_unless_they_are_used_and_more_are_wanted():
    assert set(Learner().run(30, 256, demand=16)) == {16}
    assert Learner().sample(running=5, waiting=0, is_awaited=True) == 16


def test_brief_waits_inside_the_engine_do_not_lower_slots():
    learner = Learner()

    assert {learner.sample(6, waiting, False) for waiting in (9, 0, 1, 1, 1, 0) * 5} == {16}


def test_waits_far_apart_do_not_add_up():
    learner = Learner()
    for _ in range(5):
        learner.now += 60
        assert learner.sample(6, 9) == 16


def test_an_engine_that_is_still_taking_in_a_burst_keeps_its_slots():
    learner = Learner()

    assert {learner.sample(running, 16 - running) for running in range(2, 16, 2)} == {16}


def test_an_engine_that_runs_nothing_keeps_its_slots():
    assert set(Learner().run(10, true_slots=0)) == {16}


def test_a_true_ceiling_is_tried_less_and_less_often():
    learner = Learner()
    learner.run(2, 8)

    history = learner.run(1300, 8)

    assert set(history) == {8, 9}
    tries = [at / 2 for at in range(1, len(history)) if history[at] > history[at - 1]]
    gaps = [later - earlier for earlier, later in zip([0, *tries], tries, strict=False)]
    assert gaps == pytest.approx([10, 20, 40, 80, 160, 300, 300, 300], abs=2)
    assert history.count(9) <= 2 * len(tries)


def test_a_false_ceiling_is_left():
    learner = Learner()
    assert learner.run(3, 4)[-1] == 4  # long prompts have filled its memory for a while

    assert learner.run(25, 32)[-1] == 32


def test_slots_fall_again_below_a_known_ceiling():
    learner = Learner()
    learner.run(3, 8)

    assert learner.run(2, 3)[-1] == 3


def test_a_step_that_is_not_used_is_taken_back():
    learner = Learner()
    learner.run(2, 8)
    learner.now += 10
    assert learner.sample(8, 0) == 9

    assert learner.run(3, 8, demand=8)[-1] == 8


def test_the_hit_rate_follows_recent_prompts():
    notes = Notes()
    assert learn_hit_rate(Load(0, 0), notes) is None
    for sample in range(1, 101):
        rate = learn_hit_rate(Load(1, 0, 1000 * sample, 900 * sample), notes)
    assert rate == pytest.approx(0.9)

    for sample in range(1, 41):
        rate = learn_hit_rate(Load(1, 0, 100_000 + 1000 * sample, 90_000 + 100 * sample), notes)
    assert rate == pytest.approx(0.1, abs=0.02)


def test_the_hit_rate_outlasts_idleness_and_a_restart():
    notes = Notes()
    for _ in range(3):
        assert learn_hit_rate(Load(0, 0, 10_000, 8000), notes) == 0.8

    assert learn_hit_rate(Load(1, 0, 1000, 0), notes) == pytest.approx(0.72)
