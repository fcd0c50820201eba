"""Tells the admin's webhook of troubles and of their end.

Every process reports what it sees, and Redis has just one of them tell each change.
"""

import contextlib
import logging
import math
import re
import time
from collections import deque
from collections.abc import Iterator
from itertools import accumulate, chain
from typing import NamedTuple

import requests

from llm_server.accounts.access_cache import AccessCache
from llm_server.cluster.backend import Backend
from llm_server.database.usage import DAY
from llm_server.errors import BackendError
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.shared_store import SharedStore
from llm_server.util.redaction import digest
from llm_server.wire.failures import read_timeout
from llm_server.workers.context import WorkerContext

log = logging.getLogger(__name__)

_LONG_WAIT_SECONDS = 60
_DROPPING_SECONDS = 10  # for which a dropped row counts as trouble
_OVERFLOWING_SECONDS = 15
_SENDING_SECONDS = 5
_MAX_PAUSE_SECONDS = 60
_LATE_SECONDS = 8  # the least time between a trouble and its end
_GONE = (401, 403, 404, 410)  # Discord bans an address that goes on posting after these.
_MAX_UNSENT = 100
_MAX_MESSAGE = 1900  # Discord takes 2,000
_MAX_NAME = 80


class Alert(NamedTuple):
    onset: str
    recovery: str
    lasting: float = 5  # seconds before it is worth telling


class Alerts:
    def __init__(self, context: WorkerContext, store: SharedStore, access: AccessCache) -> None:
        self._cluster = context.cluster
        self._dispatcher = context.dispatcher
        self._store = store
        self._access = access
        self._recorder = context.recorder
        self._unsent: deque[tuple[float, str]] = deque(maxlen=_MAX_UNSENT)
        self._taken: dict[str, tuple[int, float]] = {}  # by a paid backend, and when that last grew
        self._pause = 0.0
        self._next_try = 0.0

    def watch(self, is_logging_stuck: bool, pruning_problem: str | None) -> None:
        if self._cluster.settings.alert_webhook_url and self._dispatcher.connected.is_set():
            with contextlib.suppress(QueueUnavailable):
                lines = self._store.alerts(
                    dict(chain(self._alerts(is_logging_stuck), self._of_the_log(pruning_problem)))
                )
                self._unsent += ((time.time(), line) for line in lines)

    def _alerts(self, is_logging_stuck: bool) -> Iterator[tuple[str, Alert]]:
        for backend in self._cluster.backends.values():
            if backend.trust == "paid":
                yield from self._overflow(backend)
            # Lenders come and go as they please.
            is_wanted = not (backend.lender_member or backend.drained)
            if backend.fault:
                who = f"The GPU {backend.label}, lent by {_harmless(backend.lender or 'a member')},"
                aside = Alert(
                    f"{who} is set aside, since {backend.fault}.",
                    f"{who} is no longer set aside.",
                    0,
                )
                yield f"lender {backend.label}", aside
            if is_wanted and (backend.problem or backend.is_failing):
                who = f"The backend {_harmless(backend.label)}"
                how = "is down" if backend.problem else "is down: it fails its requests"
                yield f"backend {backend.label}", Alert(f"{who} {how}.", f"{who} is back up.")
        for model in self._cluster.models.values():
            wanted = [
                backend for backend in model.backends if backend.state not in ("drained", "paused")
            ]
            if (
                wanted
                and not model.base
                and all(backend.problem or backend.is_failing for backend in wanted)
            ):
                who = f"The model {_harmless(model.name)}"
                yield f"model {model.name}", Alert(f"{who} is down.", f"{who} is back up.")
        if is_logging_stuck or self._access.is_cut_off:
            yield "database", Alert("The database is away.", "The database is back.")
        yield from self._long_waits()

    def _of_the_log(self, pruning_problem: str | None) -> Iterator[tuple[str, Alert]]:
        recorder, lately = self._recorder, time.monotonic() - _DROPPING_SECONDS
        if recorder.disk.is_low:
            left = f"The log's disk is filling up: {recorder.disk.free >> 20:,} MiB are left."
            yield (
                "disk",
                Alert(f"{left} Lower log_retention_days.", "The log's disk has room again.", 0),
            )
        if recorder.disk.is_almost_full or recorder.stripped_at > lately:
            yield (
                "text",
                Alert("Rows of the log are losing their text.", "Rows keep their text again.", 0),
            )
        if recorder.dropped_at > lately:
            yield "rows", Alert("Rows of the log are being dropped.", "Rows are logged again.", 0)
        if pruning_problem and recorder.disk.is_low:
            yield "pruning", Alert("Old rows cannot be pruned.", "Old rows are pruned again.", 0)

    def _overflow(self, backend: Backend) -> Iterator[tuple[str, Alert]]:
        who, taken = f"The overflow backend {_harmless(backend.label)}", backend.taken_today
        earlier, grew_at = self._taken.get(backend.id, (taken, -math.inf))
        grew_at = time.monotonic() if taken > earlier else grew_at
        self._taken[backend.id] = (taken, grew_at)
        if time.monotonic() - grew_at < _OVERFLOWING_SECONDS:
            calm = f"{who} is idle again. It has taken {taken:,} tokens today."
            yield f"overflow {backend.label}", Alert(f"{who} is taking requests.", calm, 0)
        if (budget := backend.settings.overflow_daily_tokens) and backend.budget_left < budget / 20:
            spent = f"{who} has all but spent its budget: {taken:,} of {budget:,} tokens."
            yield f"budget {backend.label}", Alert(spent, f"{who} has budget again.")

    def _long_waits(self) -> Iterator[tuple[str, Alert]]:
        long = min(_LONG_WAIT_SECONDS, self._cluster.settings.queue_timeout / 2)
        jobs = (claim.job for claim in self._dispatcher.claims.values())
        before = time.time() - long
        for name in {job.model for job in jobs if job.received < before and not job.attempts}:
            waits = f"Waits for the model {_harmless(name)}"
            yield (
                f"waits {name}",
                Alert(f"{waits} are over {long:g} s.", f"{waits} are short again.", 0),
            )

    def send(self) -> None:
        """Sends all waiting alerts as one message, and retries for as long as that may help."""
        settings = self._cluster.settings
        if (
            not (self._unsent and (url := settings.alert_webhook_url))
            or time.monotonic() < self._next_try
        ):
            return
        held = f"webhook:{digest(url)}"  # What the webhook has asked of one process holds for all.
        with contextlib.suppress(QueueUnavailable):
            if self._store.get(held):
                return
        lines = [_dated(*unsent) for unsent in self._unsent]
        count = sum(size <= _MAX_MESSAGE for size in accumulate(len(line) + 1 for line in lines))
        try:
            _post(url, "\n".join([f"{_harmless(settings.title)}:", *lines[:count]]))
            self._pause = 0
        except BackendError as error:
            is_final = 400 <= (error.status or 0) < 500 and error.status not in (408, 429)
            log.warning(
                "The alert webhook %s. %s.", error, "Check its URL" if is_final else "Trying again"
            )
            self._pause = min(2 * self._pause + 1, _MAX_PAUSE_SECONDS)
            self._next_try = time.monotonic() + max(self._pause, error.retry_after or 0)
            with contextlib.suppress(QueueUnavailable):
                if seconds := DAY if error.status in _GONE else error.retry_after:
                    self._store.put(held, b"1", seconds)
            if not is_final:
                return
        for _ in range(count):
            self._unsent.popleft()


def _dated(at: float, line: str) -> str:
    """A late alert carries its time, since another process may have reported its end already."""
    is_late = time.time() - at >= _LATE_SECONDS
    return time.strftime("At %H:%M:%S UTC: ", time.gmtime(at)) + line if is_late else line


def _post(url: str, text: str) -> None:
    """Raises what went wrong, without the URL, which is a secret."""
    body = {"content": text, "text": text, "allowed_mentions": {"parse": []}}
    try:
        with (
            read_timeout(_SENDING_SECONDS),
            requests.post(url, json=body, allow_redirects=False, stream=True) as response,
        ):
            status, wait = response.status_code, response.headers.get("Retry-After", "")
    except OSError as error:
        raise BackendError(f"failed with {type(error).__name__}") from None
    if not 200 <= status < 300:
        refusal = BackendError(f"answered with status {status}", status=status)
        seconds = wait.partition(".")[0]
        refusal.retry_after = min(int(seconds) + 1, DAY) if seconds.isdecimal() else None
        raise refusal


def _harmless(name: str) -> str:
    """Escapes a name, so that it pings nobody in Discord or Slack and shows no address."""
    name = re.sub(r"\w+://\S*", "(a URL)", " ".join(name.split()))[:_MAX_NAME]
    return name.replace("@", "(at)").replace("<", "(").replace(">", ")")
