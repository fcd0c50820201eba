"""A key that we issued is written nowhere."""

import sqlite3
import sys

from tests.support.clients import APIS, generate, wait_until
from tests.support.engine import faults


def use_in_every_way(server, key):
    headers = {"Referer": f"http://example.org/?token={key}", "X-Api-Key": key}
    return [
        *(generate(server, api, f"My key is {key}", key=key, headers=headers) for api in APIS),
        generate(server, prompt="." * 955 + key, key=key),  # where a refused prompt is cut
        generate(server, prefix=f"/key/{key}"),
        generate(server, prefix=f"/{key}", key=key),
        generate(server, path=f"/api/v1/generate?key={key}"),
        generate(server, "chat", key=key, model=key, temperature=key),
        generate(server, "websocket", **{"X-API-KEY": key}),
        generate(server, prompt="the engine refuses", key=key),
    ]


def files_holding(text, folder):
    found = []
    for path in folder.rglob("*"):
        try:
            found += [path.name] if path.is_file() and text.encode() in path.read_bytes() else []
        except FileNotFoundError:  # a journal that has just been committed
            continue
    return found


def test_a_key_used_well_over_quota_and_revoked_is_in_no_file_or_answer(make_server, engine):
    server = make_server(engine, log_level="debug")
    key = server.add_key(max_uses=len(APIS) + 5)
    secret = key.removeprefix("sk-llm-")[:30]
    engine.fail(faults.Status(400), when="the engine refuses")
    lock = sqlite3.connect(server.database_path, timeout=10)
    lock.execute("BEGIN IMMEDIATE")  # keeps the rows in the journal

    results = use_in_every_way(server, key) + use_in_every_way(server, key)
    assert any(name.endswith(".jsonl") for name in files_holding("My key is", server.folder))
    assert not files_holding(secret, server.folder)
    lock.close()
    server.cli("token", "revoke", key)
    wait_until(lambda: not server.get("/api/usage", key=key).ok)
    results += use_in_every_way(server, key)

    assert {row["status"] for row in server.rows(len(results))} >= {200, 400, 401, 403, 404}
    assert not files_holding(secret, server.folder)
    assert secret not in str([result.events for result in results])
    assert secret not in server.get("/metrics").text + server.cli("token", "list").stdout
    assert not any(key in str(request.headers) for request in engine.requests)


def test_an_admins_own_gunicorn_logs_no_key(make_server, engine, real_redis):
    server = make_server(engine, redis_url=real_redis.url, start=False)
    key = server.add_key()
    access_log = server.folder / "access.log"
    options = ["-b", f"127.0.0.1:{server.port}", "--access-logfile", access_log]
    gunicorn = [sys.executable, "-m", "gunicorn", "--no-control-socket", "-k", "gevent"]
    server.start(command=[*gunicorn, *options, "server:app"])

    assert generate(server, prefix=f"/key/{key}").status == 200
    assert generate(server, path=f"/api/v1/generate?key={key}").status == 200

    wait_until(lambda: access_log.read_text().count("generate") == 2)
    assert not files_holding(key, server.folder)
