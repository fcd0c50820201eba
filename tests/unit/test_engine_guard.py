"""A launched engine answers only our key, though the engine itself may check none."""

import os
import sys

import requests

from llm_server.runtime.launched_engine import EnginePlan
from tests.support.ports import HOST, is_listening
from tests.support.processes import ProcessTree

OPEN_ENGINE = """
import sys, uvicorn

async def app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b"served"})

uvicorn.run(app, port=int(sys.argv[1]), lifespan="off")
"""


def test_every_route_needs_the_key(tmp_path, cleanup):
    plan = EnginePlan("any")
    command = [sys.executable, "-c", OPEN_ENGINE, plan.port]
    engine = ProcessTree(command, tmp_path / "engine.log", os.environ | plan.environment)
    cleanup.callback(engine.kill)
    engine.wait_ready(lambda: is_listening(plan.port), 30)

    def status(path, key):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        url = f"http://{HOST}:{plan.port}{path}"
        return requests.post(url, headers=headers, timeout=10).status_code

    for path in ("/v1/completions", "/invocations"):
        found = [status(path, key) for key in (None, "guess", plan.backend["api_key"])]
        assert found == [401, 401, 200]
