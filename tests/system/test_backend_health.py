"""Backends that are slow, or pass their health checks and fail all the same."""

import itertools
import threading

import pytest

from tests.support.clients import APIS, begin, generate, wait_until
from tests.support.engine import faults, tokenizer, words
from tests.support.fleet import Admin, Machine, address, crowd, texts, wait_a_keep_alive
from tests.system.test_startup import with_a_gpu  # noqa: F401

UNWILLING = (429, 404, 402, 401)


@pytest.fixture
def make_machine(cleanup):
    return lambda *args, **options: cleanup.enter_context(Machine(*args, **options))


@pytest.fixture
def ask():
    """Each request comes from a new member, so that no home draws it anywhere."""
    numbers = itertools.count(1000)
    return lambda server, *args, **options: generate(
        server, *args, ip=address(next(numbers)), **options
    )


def test_a_backend_ten_times_slower_is_left_idle_once_it_was_seen(make_server, make_engine, ask):
    slow, fast = make_engine(delay=0.2), make_engine(delay=0.02)
    server = make_server(slow, fast, concurrent_gens=4, workers=2)
    wait_until(lambda: ask(server) and slow.generations and fast.generations)
    seen = len(slow.generations)

    for start in range(0, 15, 3):
        assert texts(crowd(server, 3, start=start)) == {words(5)}

    assert len(slow.generations) == seen


def test_none_fail_while_two_of_three_answer_500(make_server, make_engine, ask):
    *bad, good = engines = [make_engine() for _ in range(3)]
    for engine in bad:
        engine.fail(faults.Status(500))
    server = make_server(*engines, concurrent_gens=4, workers=2)
    gate = good.hold(when="Member")
    busy = crowd(server, 2)
    gate.wait(2)
    for engine in bad:
        wait_until(lambda engine=engine: engine.generations or not ask(server))
    before = sum(len(engine.generations) for engine in bad)

    for pid in server.worker_pids():
        with server.only_worker(pid):
            assert {ask(server, api).shown for api in APIS * 2} == {words(5)}

    assert sum(len(engine.generations) for engine in bad) - before <= 6, "only their trials"
    gate.release()
    assert texts(busy) == {words(5)}

    for engine in bad:
        engine.recover()
    wait_until(
        lambda: ask(server) and "finished" in [it.last.outcome for it in bad], 40, interval=0.1
    )


def test_an_unwilling_backend_rests_for_every_worker_or_its_wait_is_passed_on(
    make_server, make_engine, ask
):
    unwilling = {status: make_engine(model=f"pool-{status}") for status in UNWILLING}
    alone = {status: make_engine(model=f"alone-{status}") for status in UNWILLING}
    for status, engine in [*unwilling.items(), *alone.items()]:
        engine.fail(faults.Status(status, headers={"Retry-After": "120"} if status == 429 else {}))
    idle = [make_engine(model=engine.model) for engine in unwilling.values()]
    server = make_server(*unwilling.values(), *idle, *alone.values(), workers=2)
    first, second = server.worker_pids()

    with server.only_worker(first):
        for engine in unwilling.values():
            assert ask(server, model=engine.model).shown == words(5)
            assert len(engine.generations) == 1
    with server.only_worker(second):
        for engine in unwilling.values():
            assert {ask(server, api, model=engine.model).shown for api in APIS} == {words(5)}

    assert len(unwilling[429].generations) == 1
    for status, engine in alone.items():
        for api in ("kobold", "chat", "completions-stream"):
            result = ask(server, api, model=engine.model)
            assert result.status == 503
            assert result.headers["Retry-After"] == ("120" if status == 429 else "1")
        engine.recover()
        assert ask(server, model=engine.model).shown == words(5)


def test_a_backend_that_hangs_gets_one_trial_at_a_time(make_server, make_engine, ask):
    hung, good = make_engine(), make_engine()
    hung.fail(faults.Silence())
    server = make_server(hung, good, concurrent_gens=8, workers=2, first_token_timeout=2)
    assert ask(server).shown == words(5)
    assert len(hung.generations) == 1
    calls = []

    def is_on_trial():
        calls.extend(crowd(server, 4, start=len(calls)))
        return len(hung.generations) > 1

    wait_until(is_on_trial, interval=0.25)
    for pid in server.worker_pids():
        with server.only_worker(pid):
            assert {ask(server).shown for _ in range(4)} == {words(5)}

    assert hung.peak == 1
    hung.stop()  # so that the trial need not time out
    assert texts(calls) == {words(5)}


def test_a_hung_backend_with_no_other_gets_one_request_until_it_answers(make_server, engine):
    server = make_server(engine, concurrent_gens=4, workers=2, first_token_timeout=2)
    engine.fail(faults.Silence(), times=1)
    assert generate(server).status == 503
    thinking, writing = engine.hold(times=1), engine.hold(after=1)

    calls = crowd(server, 4)
    server.wait_queue(queued=3, processing=1)
    thinking.release()

    writing.wait(3)
    writing.release()
    assert texts(calls) == {words(5)}


def hang_tokenizer(engine, until):
    usual = engine.route("POST", "/tokenize", lambda *call: until.wait() and usual(*call))


def test_a_tokenizer_that_hangs_is_waited_for_once(make_server, make_machine, cleanup, ask):
    hung, good, alone = make_machine(), make_machine(), make_machine(model="alone")
    mended = threading.Event()
    cleanup.callback(mended.set)
    for engine in (hung, alone):
        hang_tokenizer(engine, until=mended)
    server = make_server(hung, good, alone, workers=2, probe_interval=0.2, lease_timeout=4)
    numbers = itertools.count()
    long_prompt = "A word. " * 1500  # in bytes it might not fit, so it is counted

    def count(model="test-model"):
        text = f"Text {next(numbers)}"
        answer = server.post("/api/extra/tokencount", {"prompt": text, "model": model})
        return answer.ok and answer.json()["ids"] == tokenizer.encode(text)

    def asked_for_members(engine):
        return [it for it in engine.calls_to("/tokenize") if it.body["prompt"] != "Hi"]

    first = begin(server, prompt=long_prompt, model="alone")
    wait_until(lambda: count() and hung.tokenizer_calls, timeout=30)
    assert first.finish().shown == words(5)
    for engine in (hung, alone):  # each worker tries for itself, once it has heard
        wait_until(lambda it=engine: len(it.tokenizer_calls) - len(asked_for_members(it)) >= 2)

    for pid in server.worker_pids():
        with server.only_worker(pid):
            assert all(count() for _ in range(10))
            assert not count("alone")
            for model in ("test-model", "alone"):
                assert ask(server, prompt=long_prompt, model=model).shown == words(5)
    assert [len(asked_for_members(engine)) for engine in (hung, alone)] == [1, 1]

    mended.set()
    wait_until(lambda: server.on_each_worker_alone(lambda: count("alone")))


def test_waiting_requests_keep_their_place_through_a_short_outage(make_server, make_machine):
    engine = make_machine()
    server = make_server(engine.entry(name="gpu"), concurrent_gens=1, probe_interval=1, start=False)
    admin, gate = Admin(server), engine.hold(times=1)
    server.start()
    running = begin(server)
    gate.wait()
    waiting = []
    for number in range(5):
        waiting += crowd(server, 1, start=number)
        server.wait_queue(queued=number + 1)

    def answer_502(request, connection):
        connection.respond(502, "Bad Gateway")

    usual = engine.route("GET", "/health", answer_502)
    admin.wait_for("gpu", state="down")
    assert [it.status for it in engine.calls_to("/health")].count(502) >= 2, "one is forgiven"
    assert generate(server).status == 503
    engine.route("GET", "/health", usual)
    admin.wait_for("gpu", state="up")
    server.wait_queue(queued=5, processing=1)

    engine.stop()
    assert running.finish().status == 503
    admin.wait_for("gpu", state="down")
    engine.start()

    assert texts(waiting) == {words(5)}
    assert engine.prompts[1:] == [f"Member {number}:" for number in range(5)]


def test_waiting_requests_are_refused_once_the_outage_is_long(make_server, engine):
    server = make_server(engine, concurrent_gens=1, probe_interval=0.05)
    gate = engine.hold()
    running = begin(server)
    gate.wait()
    waiting = crowd(server, 5)
    server.wait_queue(queued=5)

    engine.healthy = False

    assert {call.finish().status for call in waiting} == {503}
    gate.release()
    assert running.finish().shown == words(5)
    server.wait_idle()


def test_naming_renaming_or_unnaming_a_busy_backend_gives_it_no_more_slots(
    make_server, make_engine
):
    engines = [make_engine(model=f"model-{number}") for number in range(3)]

    def entries(*names):
        pairs = zip(engines, names, strict=True)
        return [engine.entry(name=name, concurrent_gens=4) for engine, name in pairs]

    def arrive(count, start):
        return [
            call
            for at, engine in enumerate(engines)
            for call in crowd(server, count, start=start + 10 * at, model=engine.model)
        ]

    server = make_server(*entries(None, "old", "doomed"), workers=2, start=False)
    admin, gates = Admin(server), [engine.hold() for engine in engines]
    server.start()
    calls = arrive(6, start=0)
    server.wait_queue(queued=6, processing=12)

    server.edit_config(cluster=entries("named", "new", None))
    wait_until(lambda: server.log().count("Applied the new config") == 2)
    calls += arrive(2, start=100)
    server.wait_queue(queued=12, processing=12)
    for name in ("named", "new", "backend-3"):
        admin.wait_for(name, processing=4)
    calls.append(begin(server, "websocket", model="model-0"))
    wait_a_keep_alive(calls[-1])

    for gate in gates:
        gate.release()
    assert texts(calls) == {words(5)}
    assert [engine.peak for engine in engines] == [4, 4, 4]
    server.wait_idle()


def test_a_chat_is_continued_on_a_backend_that_takes_raw_prompts_only(make_server, make_engine):
    kinds = [("vllm-legacy", {}), ("oobabooga", {})]
    kinds += [(flavour, {"has_chat_template": False}) for flavour in ("vllm", "llamacpp")]
    cases = [
        (api, make_engine(), make_engine(flavour, **options))
        for flavour, options in kinds
        for api in ("chat", "chat-stream")
    ]
    entries = [
        engine.entry(serve_as=f"pool-{number}")
        for number, (_, *engines) in enumerate(cases)
        for engine in engines
    ]
    server = make_server(*entries)

    for number, (api, dying, raw) in enumerate(cases):
        dying.fail(faults.Die(after=3))
        result = generate(server, api, model=f"pool-{number}", max_tokens=8)

        assert (result.shown, result.complete) == (words(8), True), raw.flavour
        assert raw.last.prompt == f"### USER: Hello\n\n### ASSISTANT:{words(3)}"
    assert {row["response_tokens"] for row in server.rows(len(cases))} == {8}


def test_a_launched_engine_that_fails_its_restart_is_tried_again(
    make_server,
    engine,
    with_a_gpu,  # noqa: F811
    tmp_path,
):
    (program,), broken = tmp_path.glob("**/bin/vllm"), tmp_path / "broken"
    shebang, script = program.read_text().split("\n", 1)
    program.write_text(f"{shebang}\n[ -e '{broken}' ] && exit 1\n{script}")
    server = make_server(engine, args=["--model", "org/model"], env=with_a_gpu, probe_interval=0.2)
    server.wait_for_log("has loaded")

    broken.touch()
    (launched,) = [it for it in server.process.members() if "tests.support.engine" in it.cmdline()]
    launched.kill()
    server.wait_for_log("Starting it again in 1 s")

    assert generate(server, model="test-model").shown == words(5)
    assert generate(server, model="org/model").status == 503
    broken.unlink()
    wait_until(lambda: generate(server, model="org/model").text == words(5), 30, interval=0.2)


def test_leaving_after_a_backend_failed_before_any_text_costs_nothing(make_server, make_engine):
    busy, broken = make_engine(context=32768), make_engine(context=4096)
    server = make_server(busy, broken, concurrent_gens=1)
    gate = busy.hold()
    broken.fail(faults.Status(500))
    first = begin(server, "chat", " word" * 6000, ip=address(1))
    gate.wait()
    second = begin(server, "chat", ip=address(2))
    wait_until(lambda: broken.generations)
    server.wait_queue(queued=1)

    second.drop()

    (row,) = server.rows(1)
    assert (row["outcome"], row["charged"], row["prompt_tokens"]) == ("cancelled", False, 0)
    gate.release()
    assert first.finish().complete
