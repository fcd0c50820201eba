"""What the admin's webhook is told by two workers."""

import re
from collections import Counter

import pytest

from tests.support.clients import begin, generate, wait_until
from tests.support.engine import faults
from tests.support.engine.wire import Listener
from tests.support.ports import HOST, free_port

TOLD = {
    "The backend (at)here (!channel) is down.": "The backend (at)here (!channel) is back up.",
    "The model gone is down.": "The model gone is back up.",
    "The backend broken is down: it fails its requests.": "The backend broken is back up.",
    "The model failing is down.": "The model failing is back up.",
    "Waits for the model busy are over 2 s.": "Waits for the model busy are short again.",
    "The database is away.": "The database is back.",
    "Rows of the log are being dropped.": "Rows are logged again.",
}


class Webhook:
    def __init__(self, status=200, headers=None):
        self.status, self.headers = status, headers
        self.port = free_port()
        self.url = f"http://{HOST}:{self.port}/hook/a-secret"
        self.bodies = []

    def handle(self, connection):
        self.bodies.append(connection.read_request().body)
        connection.respond(self.status, "ok", self.headers)

    def heard(self):
        lines = (line for body in self.bodies for line in body["content"].splitlines()[1:])
        return Counter(re.sub(r"^At \d\d:\d\d:\d\d UTC: ", "", line) for line in lines)

    def wait_for(self, lines):
        wait_until(
            lambda: self.heard().keys() >= set(lines), 30, lambda: f"more than {self.heard()}"
        )


def test_each_trouble_and_its_end_is_told_once_though_the_webhook_was_down(
    make_server, make_engine, cleanup
):
    """All at once, since each takes a quarter of a minute."""
    gone, failing, busy = (make_engine(model=name) for name in ("gone", "failing", "busy"))
    webhook = Webhook()
    server = make_server(
        gone.entry(name="@here <!channel>"),
        failing.entry(name="broken"),
        busy.entry(concurrent_gens=1),
        workers=2,
        alert_webhook_url=webhook.url,
        queue_timeout=4,
        probe_interval=0.5,
        max_journal_bytes=500,
    )

    gone.stop()
    failing.fail(faults.Status(500))
    server.sql("ALTER TABLE switches RENAME TO elsewhere")
    assert generate(server, prompt="private " * 4000, prefix="/busy").status == 200
    gate = busy.hold()
    running = begin(server, prefix="/busy")
    gate.wait()
    waiting = begin(server, prefix="/busy")
    assert all(generate(server, prefix="/failing").status >= 500 for _ in range(2))
    server.wait_for_log("The alert webhook failed with ConnectionError. Trying again.")
    cleanup.callback(Listener(webhook.port, webhook.handle).stop)

    webhook.wait_for(TOLD)
    shown = server.stats()["models"]["failing"]
    assert (shown["online"], shown["state"]) == (False, "failing")

    gone.start()
    failing.recover()
    server.sql("ALTER TABLE elsewhere RENAME TO switches")
    gate.release()
    assert (running.finish().status, waiting.finish().status) == (200, 503)
    assert generate(server, prefix="/failing").status == 200

    webhook.wait_for(TOLD.values())
    assert webhook.heard() == Counter([*TOLD, *TOLD.values()])
    assert server.stats()["models"]["failing"]["online"]
    for body in webhook.bodies:
        assert (body["text"], body["allowed_mentions"]) == (body["content"], {"parse": []})
    assert "a-secret" not in server.log()


@pytest.mark.parametrize(("status", "least_seconds"), [(429, 590), (404, 80_000)])
def test_a_webhook_that_refuses_is_left_alone(make_server, engine, cleanup, status, least_seconds):
    webhook = Webhook(status, {"Retry-After": "600"} if status == 429 else None)
    cleanup.callback(Listener(webhook.port, webhook.handle).stop)
    server = make_server(engine, alert_webhook_url=webhook.url, probe_interval=0.5)

    engine.stop()
    (held,) = wait_until(lambda: server.redis().keys("llm:shared:webhook:*"), 30)
    engine.start()
    wait_until(lambda: "is_told" not in str(server.redis().hvals("llm:alerts")), 30)

    assert server.redis().ttl(held) > least_seconds - 60
    assert len(webhook.bodies) == 1
