"""`llm-server reload`, and the signals that a gunicorn of one's own takes."""

import contextlib
import http.client
import os
import shutil
import signal
import sys
import threading

import pytest

from tests.support import forking
from tests.support.clients import APIS, STREAMING_APIS, background, begin, generate, wait_until
from tests.support.engine import Engine, words
from tests.support.processes import ROOT, is_alive
from tests.support.server import Server
from tests.system.test_startup import with_a_gpu  # noqa: F401

pytestmark = pytest.mark.xdist_group("reload")

# Appended to the package's `app.py`, it makes every answer say which code gave it.
STAMP = """
_create_app = create_app

def create_app(*arguments):
    app = _create_app(*arguments)
    app.after_request(lambda response: response.headers.set("X-Code", "new") or response)
    return app
"""


@pytest.fixture(scope="module")
def engine():
    with Engine() as engine:
        yield engine


@pytest.fixture(autouse=True)
def afresh(engine):
    engine.reset()


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """A copy of the code, which tests may change."""
    return shutil.copytree(ROOT / "llm_server", tmp_path_factory.mktemp("code") / "llm_server")


@pytest.fixture(scope="module")
def server(engine, package):
    patient = {"preempt_after": 0, "silence_timeout": 120, "simultaneous_requests_per_ip": 20}
    with Server(engine, concurrent_gens=3, **patient) as server:
        yield server.start(command=[*forking.COMMAND, "serve"], cwd=package.parent)


@contextlib.contextmanager
def appended(path, text):
    before = path.read_text() if path.exists() else None
    path.write_text((before or "") + text)
    try:
        yield
    finally:
        path.unlink() if before is None else path.write_text(before)


def private_redis(server):
    return server.redis().info()["run_id"]


def wait_gone(pids):
    wait_until(lambda: not any(map(is_alive, pids)), 20)


def test_what_runs_and_waits_is_finished_whole_and_in_order(server, engine, package):
    old, redis, gate = server.worker_pids(), private_redis(server), engine.hold(after=2)
    running = [begin(server, api, "running", max_tokens=9) for api in STREAMING_APIS[1:]]
    gate.wait(3)
    waiting = []

    def join_the_line(api):
        number = len(waiting)
        waiting.append(begin(server, api, f"w{number}", ip=f"10.0.2.{9 - number}", timeout=60))
        server.wait_queue(queued=number + 1)

    join_the_line("kobold")
    join_the_line("websocket")
    with appended(package / "app.py", STAMP):
        server.cli("reload")
    join_the_line("completions")
    join_the_line("kobold-sse")

    server.wait_queue(queued=4, processing=3)
    assert all(map(is_alive, old))
    for started in range(4, 8):
        gate.release_one()
        wait_until(lambda started=started: len(engine.generations) == started and gate.held == 3)
    gate.release()
    assert [call.finish().text for call in running] == [words(9)] * 3
    assert [call.finish().text for call in waiting] == [words(5)] * 4
    assert [call.result.headers.get("X-Code") for call in waiting] == [None, None, "new", "new"]
    assert (engine.prompts[3:], engine.peak) == (["w0", "w1", "w2", "w3"], 3)
    wait_gone(old)
    server.wait_idle()
    server.rows(7)
    assert server.process.returncode is None
    assert (server.data_dir / "lock").read_text() == str(server.pid)
    assert private_redis(server) == redis


@contextlib.contextmanager
def steady_load(server):
    """Yields what each request came to: on fresh connections, websockets and kept-alive ones."""
    outcomes, done = [], threading.Event()

    def fresh(api):
        while not done.wait(0.02):
            outcomes.append(generate(server, api).shown)

    def kept_alive():
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as kept:
            while not done.wait(0.02):
                kept.request("POST", "/api/v1/generate", '{"prompt": "Hi", "max_length": 5}')
                answer = kept.getresponse().read().decode()
                outcomes.append(words(5) if words(5) in answer else answer)

    users = [background(fresh, api) for api in ("chat-stream", "websocket")]
    users += [background(kept_alive) for _ in range(2)]
    try:
        wait_until(lambda: len(outcomes) > 4)
        yield outcomes
    finally:
        done.set()
        for user in users:
            user.result(30)


def test_no_request_is_refused_under_load_and_new_settings_hold(server, engine):
    old = server.worker_pids()
    with begin(server, "websocket") as idle_websocket, steady_load(server) as outcomes:
        idle_websocket.read_to_end()
        server.edit_config(workers=2, port=1)
        try:
            said = server.cli("reload").stderr
        finally:
            server.edit_config(port=server.port)
        wait_gone(old)

    assert set(outcomes) == {words(5)}
    assert engine.peak <= 3
    assert len(server.worker_pids()) == 2
    assert "The change to port needs a restart." in said
    server.edit_config(workers=1)


@pytest.mark.parametrize(
    ("file", "text", "reason"),
    [
        ("app.py", "\nimport not_installed\n", "No module named 'not_installed'"),
        ("database/migrations/versions/9999_next.py", "", "migration of the database. Restart"),
        ("queue/__init__.py", "\nREDIS_LAYOUT = 'next'\n", "another layout in Redis. Restart"),
    ],
    ids=["broken", "migration", "layout"],
)
def test_code_that_cannot_take_over_changes_nothing(server, package, file, text, reason):
    workers = server.worker_pids()

    with appended(package / file, text):
        done = server.cli("reload", check=False)

    assert done.returncode == 1
    assert "Nothing was changed" in done.stderr
    assert reason in done.stderr
    assert server.worker_pids() == workers
    assert generate(server).text == words(5)
    server.allow_tracebacks = True  # the reason is logged too


def test_code_that_fails_only_as_it_starts_changes_nothing(server, package):
    workers, server.allow_tracebacks = server.worker_pids(), True

    with appended(package / "app.py", "\ncreate_app = None\n"):
        done = server.cli("reload", check=False)

    assert "did not start" in done.stderr
    assert "'NoneType' object is not callable" in server.log()
    assert server.worker_pids() == workers
    assert generate(server).text == words(5)


def test_a_broken_config_changes_nothing(server):
    workers = server.worker_pids()

    with appended(server.config_path, "max_queue_length: many\n"):
        done = server.cli("reload", check=False)
        server.process.send(signal.SIGHUP)
        wait_until(lambda: "max_queue_length" in server.log().rpartition("Not reloaded")[2])

    assert done.returncode == 1
    assert "max_queue_length" in done.stderr
    assert server.worker_pids() == workers
    assert generate(server).text == words(5)


def test_with_no_server_it_says_so(make_server):
    done = make_server(start=False).cli("reload", check=False)

    assert done.returncode == 1
    assert "No server is running" in done.stderr


def test_a_launched_engine_stays_up(make_server, with_a_gpu):  # noqa: F811
    server = make_server(args=["--model", "org/model"], env=with_a_gpu)

    server.cli("reload")

    assert generate(server, "chat").body["model"] == "org/model"
    assert server.log().count("Loading weights") == 1
    assert server.stop() == 0
    assert not server.process.members()


def test_after_a_reload_a_dead_worker_is_replaced_and_sigterm_drains_all(make_server, engine):
    server, gate = make_server(engine, concurrent_gens=2), engine.hold(after=2)
    on_old = begin(server, "chat-stream")
    on_old.read(2)
    server.cli("reload")
    (worker,) = server.worker_pids()
    os.kill(worker, signal.SIGKILL)
    wait_gone([worker])
    on_new = begin(server, "chat-stream")
    on_new.read(2)

    server.terminate()
    wait_until(lambda: server.get("/health").status_code == 503)
    gate.release()

    assert [on_old.finish().text, on_new.finish().text] == [words(5)] * 2
    assert server.process.wait(20) == 0
    assert not server.process.members()
    server.rows(2)


def test_a_gunicorn_of_ones_own_hands_over_at_sighup_and_drains_at_sigterm(
    make_server, engine, real_redis
):
    server = make_server(engine, redis_url=real_redis.url, concurrent_gens=1, start=False)
    gunicorn = [sys.executable, "-m", "gunicorn", "-k", "gevent", "--no-control-socket"]
    server.start(command=[*gunicorn, "-b", f"127.0.0.1:{server.port}", "server:app"])

    def one_runs_and_one_waits():
        gate = engine.hold(after=2, times=1)
        running = begin(server, "chat-stream")
        running.read(2)
        waiting = begin(server, "chat")
        server.wait_queue(queued=1)
        return gate, running, waiting

    (old,), (gate, running, waiting) = server.worker_pids(), one_runs_and_one_waits()
    os.kill(server.pid, signal.SIGHUP)
    wait_until(lambda: server.worker_pids() not in ([], [old]) and old not in server.worker_pids())
    gate.release()
    assert [running.finish().text, waiting.finish().text] == [words(5)] * 2
    assert [generate(server, api).text for api in APIS] == [words(5)] * len(APIS)

    gate, running, waiting = one_runs_and_one_waits()
    server.terminate()
    assert "shutting down" in waiting.finish().error
    assert server.get("/health").status_code == 503
    gate.release()
    assert running.finish().text == words(5)
    assert server.process.wait(20) == 0
    server.rows(4 + len(APIS))
