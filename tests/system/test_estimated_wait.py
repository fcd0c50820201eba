"""The wait that a member is told while long replies hold every slot."""

import re
import time

from tests.support.clients import begin, generate


def test_the_estimate_follows_the_running_replies_and_counts_down(make_server, engine):
    server = make_server(engine, concurrent_gens=2, workers=2)
    for _ in range(4):  # by these, a slot would be free in no time
        generate(server)
    engine.pace(0.006, when="long")
    with (
        begin(server, "chat-stream", "long", max_tokens=900, ip="10.0.2.1") as sooner,
        begin(server, "chat-stream", "long", max_tokens=2000, ip="10.0.2.2"),
    ):
        sooner.read(250)
        waiter, told = begin(server, "chat-stream", ip="10.0.2.3"), []
        while (comment := waiter.read_comment()) is not None:
            if found := re.fullmatch(r"queued position=1 wait=([\d.]+)s", comment):
                told.append((float(found[1]), time.monotonic()))

    started = waiter.finish().times[0]
    assert len(told) >= 2
    assert told[0][0] > told[-1][0]
    for estimate, at in told:
        assert abs(estimate - (started - at)) <= 1 + 0.4 * (started - at), (told, started)
