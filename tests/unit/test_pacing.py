"""When reads are held, and for how long."""

import contextlib
import random
from types import SimpleNamespace

import pytest

from llm_server.wire import pacing
from llm_server.wire.pacing import MANY_STREAMS, Pace


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, holds=[])

    def wait(_, seconds):
        clock.holds.append(seconds)
        clock.now += seconds

    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(pacing, "_wait_for", wait)
    return clock


def read(clock, pace, streams=MANY_STREAMS, gap=0.004):
    dice = random.Random(0)
    with contextlib.ExitStack() as stack:
        for _ in range(streams):
            stack.enter_context(Pace())
        for _ in range(200):
            clock.now += gap * dice.uniform(0.5, 1)
            pace.hold()
    return clock.holds


def test_a_busy_process_holds_a_quick_stream_for_less_than_50_ms(clock):
    holds = read(clock, Pace(is_watched=True, is_flowing=True))

    assert len(holds) == 199
    assert 0.03 < min(holds) <= max(holds) <= 0.045


@pytest.mark.parametrize(
    ("pace", "conditions"),
    [
        (Pace(is_watched=True), {}),
        (Pace(is_flowing=True), {}),
        (Pace(is_watched=True, is_flowing=True), {"streams": MANY_STREAMS - 1}),
        (Pace(is_watched=True, is_flowing=True), {"gap": 0.2}),
    ],
    ids=["before the first token", "a blocking reply", "a quiet process", "a slow stream"],
)
def test_nothing_else_is_held(clock, pace, conditions):
    assert read(clock, pace, **conditions) == []
