"""The server's end of one tunnel."""

import contextlib
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import gevent
import orjson
from gevent.queue import Queue

from llm_server.errors import MALFORMED
from llm_server.generation import Json
from llm_server.lending.backend import Entry
from llm_server.lending.protocol import OFFER_SECONDS, SILENCE_SECONDS, Loan
from llm_server.lending.relay import GONE
from llm_server.lending.roster import Roster
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.priority_queue import PriorityQueue

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.1
_LASTING_SECONDS = 3 * OFFER_SECONDS  # for which an entry outlives a process that has died
_LAST_CALLS_SECONDS = 1  # for those that were on their way to a tunnel that has been replaced
_MOVING_SECONDS = 10
_MOST_FOR_A_KEY = 16


class Websocket(Protocol):
    def send(self, data: bytes) -> None: ...

    def receive(self, timeout: float) -> str | bytes | None: ...


class Host(Protocol):
    """What a tunnel asks of the process that holds it."""

    def why_barred(self) -> str | None: ...

    def is_leaving(self) -> bool: ...

    def knows_every_model(self) -> bool: ...

    def announce(self) -> None:
        """Have every process read the roster."""


@dataclass(slots=True)
class _Call:
    caller: str
    answers: int = 0


class _Over(Exception):
    """With a reason, the lender is not to come back."""


class Tunnel:
    def __init__(
        self, websocket: Websocket, key_id: str, roster: Roster, queue: PriorityQueue, host: Host
    ) -> None:
        self._websocket = websocket
        self._key_id = key_id
        self._roster = roster
        self._queue = queue
        self._host = host
        self._id = secrets.token_hex(8)
        self._calls: dict[str, _Call] = {}
        self._outbox: Queue[Json] = Queue()
        self._loan: Loan | None = None  # the latest
        self._entered: Entry | None = None
        self._accepted: list[str] = []
        self._replaced_at: float | None = None
        self._moving_since: float | None = None
        self._dismissal: str | None = None

    def run(self) -> None:
        relay = self._roster.relay
        relay.tunnels[self._id] = self._deliver
        helpers = [gevent.spawn(self._quietly, it) for it in (self._read, self._write)]
        goodbye = None
        try:
            self._keep(lambda: any(helper.dead for helper in helpers))
        except _Over as over:
            goodbye = str(over)
        finally:
            del relay.tunnels[self._id]
            gevent.killall(helpers)
            self._withdraw(for_good=bool(goodbye))
            for name, call in self._calls.items():
                relay.send(call.caller, GONE | {"call": name})
        if goodbye:
            log.info("Ended a loan of key %s: %s", self._key_id, goodbye)
            self._websocket.send(orjson.dumps({"goodbye": goodbye}))

    # What comes and goes

    def _deliver(self, message: Json) -> None:
        """From any process. It never waits for the lender."""
        if "dismiss" in message:
            self._dismissal = message["dismiss"]
        elif "generation" in message:
            self._calls[message["call"]] = _Call(message["from"])
            self._outbox.put({"call": message["call"], "generation": message["generation"]})
        else:
            self._cancel(message["call"])

    def _cancel(self, name: str) -> None:
        if self._calls.pop(name, None):
            self._outbox.put({"call": name, "cancel": True})

    def _write(self) -> None:
        for frame in self._outbox:
            self._websocket.send(orjson.dumps(frame))

    def _read(self) -> None:
        while (received := self._websocket.receive(SILENCE_SECONDS)) is not None:
            frame = orjson.loads(received)
            if "offer" in frame:
                self._take_offer(Loan.model_validate(frame["offer"]))
            elif call := self._calls.get(name := frame["call"]):
                self._pass_on(name, call, frame)

    def _take_offer(self, loan: Loan) -> None:
        if self._loan and self._loan.instance != loan.instance:
            raise ValueError("a tunnel leads to one engine")
        self._loan = loan
        if self._outbox.empty():  # else it hears from us anyway
            self._outbox.put({"accepted": self._accepted})

    def _pass_on(self, name: str, call: _Call, frame: Json) -> None:
        kind = "delta" if "delta" in frame else "end"
        answer = {"call": name, "number": call.answers, kind: frame[kind]}
        call.answers += 1
        if kind == "end":
            del self._calls[name]
        if not self._roster.relay.send(call.caller, answer):
            self._cancel(name)

    def _quietly(self, work: Callable[[], None]) -> None:
        with contextlib.suppress(OSError, RuntimeError, *MALFORMED):  # it closed, or talks nonsense
            work()

    # Its entry in the roster

    def _keep(self, is_broken: Callable[[], bool]) -> None:
        renew_at = 0.0
        while not is_broken():
            if reason := self._dismissal or self._host.why_barred():
                raise _Over(reason)
            now, loan = time.monotonic(), self._loan
            if self._host.is_leaving() and self._moving_since is None:
                self._moving_since = now
                self._outbox.put({"move": True})
            if self._has_served_its_time(now):
                raise _Over(
                    "" if self._moving_since else "Another lender has taken over this engine."
                )
            is_new = not self._entered or self._entered.loan != loan
            if loan and not self._replaced_at and (is_new or now >= renew_at):
                renew_at = now + OFFER_SECONDS / (4 if self._moving_since else 1)
                with contextlib.suppress(QueueUnavailable):
                    self._enter(loan)
            gevent.sleep(_LOOK_SECONDS)

    def _has_served_its_time(self, now: float) -> bool:
        if (
            self._moving_since
            and now - self._moving_since > _MOVING_SECONDS
            and not self._replaced_at
        ):
            self._withdraw(for_good=False)
            self._replaced_at = now
        return not self._calls and now - (self._replaced_at or now) > _LAST_CALLS_SECONDS

    def _enter(self, loan: Loan) -> None:
        entry = Entry(key_id=self._key_id, holder=self._queue.owner, tunnel=self._id, loan=loan)
        accepted = self._judged(entry)
        if not self._queue.lend(
            entry.backend_id, self._id, entry.model_dump_json(), _LASTING_SECONDS, not self._entered
        ):
            self._replaced_at = time.monotonic()
            return
        is_news, self._entered = entry != self._entered, entry
        if is_news:
            self._host.announce()
        if accepted != self._accepted:
            self._accepted = accepted
            self._outbox.put({"accepted": accepted})

    def _judged(self, entry: Entry) -> list[str]:
        roster, loan = self._roster, entry.loan
        if not (key := roster.lending_key(self._key_id)):
            raise _Over("This key may no longer lend.")
        siblings = [it.entry for it in roster.backends.values() if it.entry.key_id == key.id]
        if not self._entered and sum(it.is_connected for it in siblings) >= _MOST_FOR_A_KEY:
            raise _Over(f"One key may lend {_MOST_FOR_A_KEY} engines at once.")
        accepted = list(roster.allowed(key, loan))
        if loan.models and not accepted and (key.models or self._host.knows_every_model()):
            may = ", ".join(key.models) or "the chat models that the server has already"
            raise _Over(f"This key may lend only {may}. --serve-as gives your model another name.")
        return accepted if loan.state == "up" else []

    def _withdraw(self, for_good: bool) -> None:
        """Otherwise it stays known for a while, so that its models' users hear that it is away."""
        if (entry := self._entered) and not self._replaced_at:
            with contextlib.suppress(QueueUnavailable):
                text = "" if for_good else entry.model_dump_json()
                self._queue.lend(entry.backend_id, self._id, text, 0, False)
                self._host.announce()
