"""When reads are held, and for how long."""

import random
from types import SimpleNamespace

import pytest

from llm_server.wire import pacing
from llm_server.wire.pacing import MANY_STREAMS, Pace, Pacer


def delayed_reads(monkeypatch, streams=MANY_STREAMS, gap=0.004, **state):
    clock, dice = SimpleNamespace(now=1000.0), random.Random(0)
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: clock.now))
    pace, delayed = Pace(SimpleNamespace(streams=streams, delay=lambda now: None), **state), 0
    for _ in range(200):
        clock.now += gap * dice.uniform(0.5, 1)
        delayed += pace.delay_read()
    return delayed


def test_a_busy_process_delays_the_reads_of_a_quick_stream(monkeypatch):
    assert delayed_reads(monkeypatch, is_live=True, is_flowing=True) == 199


@pytest.mark.parametrize(
    "conditions",
    [
        {"is_live": True},
        {"is_flowing": True},
        {"is_live": True, "is_flowing": True, "streams": MANY_STREAMS - 1},
        {"is_live": True, "is_flowing": True, "gap": 0.2},
    ],
    ids=["before the first token", "a blocking reply", "a quiet process", "a slow stream"],
)
def test_nothing_else_is_delayed(monkeypatch, conditions):
    assert delayed_reads(monkeypatch, **conditions) == 0


def test_a_delay_is_under_50_ms(monkeypatch):
    delays = []
    timer = SimpleNamespace(start=lambda *_, **__: None)
    loop = SimpleNamespace(timer=lambda seconds: delays.append(seconds) or timer)
    monkeypatch.setattr(pacing.gevent, "get_hub", lambda: SimpleNamespace(loop=loop))
    monkeypatch.setattr(pacing, "Waiter", lambda: SimpleNamespace(get=lambda: None))

    for step in range(100):
        Pacer().delay(1000 + step / 7)

    assert 0.03 < min(delays) <= max(delays) <= 0.0451
