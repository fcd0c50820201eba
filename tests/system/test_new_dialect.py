"""An entry in the table of dialects is all that a new API needs."""

import json
import sys

from tests.support.engine import words


def test_a_new_dialect_is_served_described_and_advertised(make_server, engine, real_redis):
    config = {"redis_url": real_redis.url, "blocked_addresses": ["10.0.2.1"]}
    server = make_server(engine, start=False, **config)
    gunicorn = [sys.executable, "-m", "gunicorn", "--no-control-socket", "-k", "gevent"]
    server.start(
        command=[*gunicorn, "-b", f"127.0.0.1:{server.port}", "tests.system.lines_dialect:app"]
    )
    body = {"prompt": "Hi", "max_tokens": 3}

    stopped = server.post("/test-model/api/lines", body | {"stop": " w2"})
    blocked = server.post("/lines", body, ip="10.0.2.1")
    gate = engine.hold()
    streamed = server.post("/lines", body | {"stream": True}, stream=True)
    gate.release()
    first, *rest, last = map(json.loads, streamed.iter_lines())

    assert stopped.json() == {"text": words(2), "stopped_at": " w2"}
    assert (blocked.status_code, list(blocked.json())) == (403, ["problem"])
    assert streamed.headers["Content-Type"] == "application/x-ndjson"
    assert (first, last) == ({"alive": True}, {"tokens": 3})
    assert "".join(line.get("text", "") for line in rest) == words(3)
    assert [row["api"] for row in server.rows(3)] == ["lines"] * 3
    assert "/lines" in server.get("/openapi.json").json()["paths"]
    assert f"{server.url}/lines" in server.get("/").text
