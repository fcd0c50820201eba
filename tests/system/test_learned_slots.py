"""Where nothing says how many requests an engine runs at once, the server finds out."""

import contextlib

import pytest

from tests.support.clients import begin, wait_until
from tests.support.engine import words
from tests.support.fleet import Admin, Machine, crowd, texts
from tests.support.sharing import serving

pytestmark = pytest.mark.xdist_group("learned-slots")

FLAVOURS = ("vllm", "openai")  # with /metrics, and without


@pytest.fixture(scope="module")
def engines():
    """Each is a model of its own, under the same name, so that no test teaches another's."""
    found = {f"small-{flavour}": Machine(flavour, runs=3) for flavour in FLAVOURS}
    found |= {f"large-{flavour}": Machine(flavour) for flavour in FLAVOURS}
    found |= {"set-high": Machine(runs=1), "set-low": Machine()}
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(engine) for name, engine in found.items()}


@pytest.fixture(scope="module")
def server(engines):
    entries = [
        engine.entry(name=name, serve_as=name, concurrent_gens=4 if "set" in name else None)
        for name, engine in engines.items()
    ]
    with serving(*entries, workers=2, preempt_after=0) as server:
        yield server


@pytest.fixture(scope="module")
def admin(server):
    return Admin(server)


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_slots_go_down_and_those_that_waited_inside_are_called_back(
    server, admin, engines, flavour
):
    name = f"small-{flavour}"
    engine = engines[name]
    admin.wait_for(name, slots=16, slots_are_learned=True)
    gate = engine.hold(after=1)
    calls = crowd(server, 3, model=name)
    gate.wait(3)
    calls += crowd(server, 6, start=3, model=name)

    admin.wait_for(name, slots=3, processing=3)
    server.wait_queue(queued=6, processing=3)
    wait_until(lambda: not engine.waiting)

    calls.append(begin(server, prompt="Urgent", key=admin.key, model=name))
    server.wait_queue(queued=7)
    gate.release_one()
    wait_until(lambda: "Urgent" in [it.prompt for it in engine.running if it.tokens])
    gate.release()
    assert texts(calls) == {words(5)}
    assert not [generation for generation in engine.cancelled if generation.tokens]
    server.wait_idle()


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_slots_go_up_while_requests_wait_and_the_engine_keeps_up(server, admin, engines, flavour):
    name = f"large-{flavour}"
    gate = engines[name].hold(after=1)

    calls = crowd(server, 30, model=name)

    gate.wait(30, timeout=30)
    assert 30 <= admin.backend(name)["slots"] <= 54, "and no further, once nobody waits"
    gate.release()
    assert texts(calls) == {words(5)}


def test_configured_slots_never_change(server, admin, engines):
    high, low = engines["set-high"], engines["set-low"]
    gates = [engine.hold(after=1) for engine in (high, low)]
    calls = crowd(server, 8, model="set-high") + crowd(server, 8, start=8, model="set-low")
    server.wait_queue(queued=8, processing=8)
    high.wait_running(4)
    low.wait_running(4)

    for engine in (high, low):  # two samples are enough to change learned slots
        wait_until(lambda it=engine: len(it.calls_to("/metrics")) >= 2, timeout=20)

    for gate in gates:
        gate.release()
    assert texts(calls) == {words(5)}
    for name in ("set-high", "set-low"):
        admin.wait_for(name, slots=4, slots_are_learned=False)
        assert (engines[name].peak, engines[name].cancelled) == (4, [])
