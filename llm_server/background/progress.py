"""Tells the cluster when this process's running replies should end, and its streams their wait."""

import contextlib
import time
from collections import defaultdict

from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.snapshot import Throughput
from llm_server.workers.attempt import Attempt
from llm_server.workers.dispatcher import Claim, Dispatcher

_LONG_REPLY_TOKENS = 1024
_SHORT_QUEUE = 200  # in a longer one the running replies hardly matter, and asking is dear


def report_progress(dispatcher: Dispatcher) -> None:
    if not dispatcher.connected.is_set() or dispatcher.snapshot.waiting.total() > _SHORT_QUEUE:
        return
    ends: dict[str, list[float]] = defaultdict(list)
    waiting = []
    for claim in dispatcher.claims.values():
        throughput = dispatcher.snapshot.throughput.get(claim.ticket.model, Throughput())
        if claim.attempt and (left := _seconds_left(claim, claim.attempt, throughput)):
            ends[claim.ticket.backend].append(left)
        elif claim.job.place.position and claim.job.heartbeat:
            waiting.append(claim)
    with contextlib.suppress(QueueUnavailable):  # the heartbeat reports an outage
        if ends:
            dispatcher.queue.report_eta(ends)
        if waiting:
            backends = list(dispatcher.snapshot.running)
            dispatcher.snapshot = dispatcher.queue.snapshot(backends, positions=True)
            dispatcher.update_places(waiting)


def _seconds_left(claim: Claim, attempt: Attempt, throughput: Throughput) -> float | None:
    """It is taken to be of the usual length until it is longer, and then to be a long one."""
    if not (reply := claim.job.reply) or not attempt.first_token or attempt.tokens < 2:
        return None
    made, usual = (
        reply.tokens / reply.generation.choices,
        throughput.tokens / max(throughput.requests, 1),
    )
    # In steps, since a length that grew with the reply would make the wait count up.
    length = usual if made < usual else max(_LONG_REPLY_TOKENS, 2 ** int(made).bit_length())
    step = (
        (time.monotonic() - attempt.first_token) / (attempt.tokens - 1) * reply.generation.choices
    )
    return (min(length, reply.generation.max_tokens) - made) * step
