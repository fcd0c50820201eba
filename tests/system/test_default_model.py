"""A member never gets another model than the one that they asked for, or have always had."""

import os
import signal

from tests.support.clients import APIS, generate, wait_until
from tests.support.engine import words


def on_both_workers(server, check):
    wait_until(lambda: server.on_each_worker_alone(check), interval=0.05)


def default_of(server):
    return server.stats()["default_model"]


def is_online(server, model):
    return server.stats()["models"].get(model, {}).get("online", False)


def test_a_model_that_is_down_is_a_503_after_any_restart(make_server, make_engine):
    up, down = make_engine(model="a"), make_engine(model="b")
    server = make_server(up, down, workers=2, probe_interval=0.1)
    on_both_workers(server, lambda: is_online(server, "b"))
    down.stop()

    def refuses_b():
        for api in APIS:
            result = generate(server, api, model="b")
            assert "The model b is not available" in result.shown
            assert result.status == 503 or api in ("websocket", "kobold-sse")
        return True

    on_both_workers(server, lambda: not is_online(server, "b"))
    os.kill(server.worker_pids()[0], signal.SIGKILL)
    wait_until(lambda: server.log().count(" is up: a ") == 3, timeout=30)
    assert server.on_each_worker_alone(refuses_b)

    server.restart()
    assert server.on_each_worker_alone(refuses_b)
    assert not up.generations


def test_the_default_stays_when_a_larger_model_joins_or_its_own_goes_down(make_server, make_engine):
    main, larger = make_engine(model="main"), make_engine(model="larger")
    server = make_server(main.entry(concurrent_gens=2), workers=2, probe_interval=0.1)

    server.edit_config(cluster=[larger.entry(concurrent_gens=32), main.entry(concurrent_gens=2)])
    on_both_workers(server, lambda: is_online(server, "larger"))
    assert server.on_each_worker_alone(lambda: generate(server, "chat").body["model"] == "main")

    main.stop()
    on_both_workers(server, lambda: not is_online(server, "main"))
    assert server.on_each_worker_alone(lambda: generate(server).status == 503)

    server.restart()
    assert server.on_each_worker_alone(lambda: generate(server).status == 503)

    main.start()
    on_both_workers(server, lambda: generate(server).shown == words(5))
    assert not larger.generations


def test_the_default_moves_when_its_backend_serves_something_else_or_leaves(
    make_server, make_engine
):
    main, other = make_engine(model="main"), make_engine(model="other")
    entries = [other.entry(concurrent_gens=2), main.entry(concurrent_gens=8)]
    server = make_server(*entries, workers=2, probe_interval=0.1)
    on_both_workers(server, lambda: default_of(server) == "main")

    main.model = "successor"
    on_both_workers(server, lambda: default_of(server) == "successor")
    assert generate(server, "chat").body["model"] == "successor"

    server.edit_config(cluster=entries[:1])
    on_both_workers(server, lambda: default_of(server) == "other")
    assert generate(server, "chat").body["model"] == "other"
