"""A command or admin call returns once every process obeys it."""

import os
import signal

import pytest

from tests.support.clients import STREAMING_APIS, background, begin, generate, row_of, wait_until
from tests.support.sharing import shared_server

pytestmark = pytest.mark.xdist_group("changes")

engine, server = shared_server(workers=2, concurrent_gens=1, auth_required=True)


def on_each_worker(server, ask):
    """With the others frozen, and no second try."""
    answers = []
    for pid in (pids := server.worker_pids()):
        with server.only_worker(pid, pids):
            answers.append(ask())
    return answers


def statuses(server, key):
    return on_each_worker(server, lambda: server.get("/api/usage", key=key).status_code)


def priorities(server, key):
    return on_each_worker(
        server, lambda: server.get("/api/usage", key=key).json()["key"]["priority"]
    )


def test_both_workers_obey_a_command_when_it_returns(server):
    key = server.add_key()
    assert statuses(server, key) == [200, 200]

    edited = server.cli("token", "edit", key, "--priority", 7)
    assert priorities(server, key) == [7, 7]

    revoked = server.cli("token", "revoke", key)
    assert statuses(server, key) == [401, 401]
    assert "Warning" not in edited.stderr + revoked.stderr


def test_both_workers_obey_an_admin_call_when_it_returns(server):
    admin = server.add_key(admin=True)

    key = server.post("/admin/api/tokens", {}, key=admin).json()
    assert statuses(server, key["token"]) == [200, 200]

    server.request("PATCH", f"/admin/api/tokens/{key['id']}", json={"priority": 7}, key=admin)
    assert priorities(server, key["token"]) == [7, 7]

    server.request("DELETE", f"/admin/api/tokens/{key['id']}", key=admin)
    assert statuses(server, key["token"]) == [401, 401]


def test_with_a_frozen_worker_a_change_warns_and_succeeds(server):
    admin, (_, frozen) = server.add_key(admin=True), server.worker_pids()

    os.kill(frozen, signal.SIGSTOP)
    try:
        call = background(server.post, "/admin/api/tokens", {}, key=admin)
        command = server.cli("token", "add")
        response = call.result(30)
    finally:
        os.kill(frozen, signal.SIGCONT)

    assert "1 of the processes did not confirm" in command.stderr
    assert response.status_code == 201
    assert "Not every process has confirmed" in server.log()
    server.wait_for_key(command.stdout.strip())


@pytest.mark.parametrize("api", STREAMING_APIS)
def test_revoking_a_key_ends_its_running_and_waiting_requests(server, engine, api):
    key, other = server.add_key(simultaneous=5), server.add_key()
    gate = engine.hold(after=2, times=1)
    running = begin(server, api, key=key)
    running.read()
    gate.wait()
    engine.hold(when="second")  # it may get the freed slot before its own worker has heard
    waiting, bystander = begin(server, "chat", "second", key=key), begin(server, "chat", key=other)
    wait_until(lambda: server.redis().hlen("llm:tickets") == 3)

    server.cli("token", "revoke", key)

    assert "revoked" in running.finish().shown
    assert waiting.finish().status == 401
    assert bystander.finish().status == 200
    engine.wait_running(0)
    assert len(engine.cancelled) == len(engine.generations) - 1 > 0
    assert row_of(server, running.result)["response_tokens"] == 2


def test_an_open_websocket_does_not_outlive_its_key(server, engine):
    key = server.add_key()
    with begin(server, "websocket", key=key) as call:
        call.read_to_end()
        server.cli("token", "revoke", key)

        call.websocket.send('{"prompt": "Again", "max_new_tokens": 5}')

        assert "revoked" in call.websocket.recv(10)
    assert len(engine.generations) == 1


def test_commands_work_with_the_server_stopped(make_server, engine):
    server = make_server(engine, auth_required=True, start=False)

    added = server.cli("token", "add")

    assert "Warning" not in added.stderr
    assert generate(server.start(), key=added.stdout.strip()).status == 200


def test_commands_work_with_redis_away_or_just_back(make_server, engine, real_redis):
    server = make_server(engine, auth_required=True, redis_url=real_redis.url)

    real_redis.client.flushall()
    assert statuses(server, server.add_key()) == [200]

    real_redis.kill()
    added = server.cli("token", "add")
    assert "Redis does not answer" in added.stderr
    server.wait_for_key(added.stdout.strip())


def test_rows_edited_by_hand_take_effect(make_server, engine, storage):
    server = make_server(engine, auth_required=True, **storage)
    gate = engine.hold()
    server.sql("INSERT INTO token_auth (token, priority) VALUES ('Ann', 12), ('Bob', 21)")
    server.add_key()  # spares a wait, since it has all keys read
    running = begin(server, "chat", key="Ann")
    gate.wait()

    server.sql("UPDATE token_auth SET priority = 33 - priority")  # no count or sum changes
    wait_until(lambda: priorities(server, "Bob") == [12])
    server.sql("UPDATE token_auth SET token = 'Cy' WHERE token = 'Ann'")

    assert running.finish().status == 401
    assert statuses(server, "Cy") == [200]
