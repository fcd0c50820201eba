"""The server's end of one tunnel."""

import contextlib
import logging
import math
import secrets
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import gevent
import orjson
from gevent.queue import Queue

from llm_server.errors import MALFORMED
from llm_server.generation import Json
from llm_server.lending.listing import Host, Listing, LoanEnded
from llm_server.lending.protocol import OFFER_SECONDS, SILENCE_SECONDS, Loan
from llm_server.lending.registry import LenderRegistry
from llm_server.lending.relay import ALIVE, GONE

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.1
_KEPT_BYTES = 256 << 10  # of each call's answers, in case they must be sent again
_KEPT_SECONDS = 30
_LAST_CALLS_SECONDS = 1  # for those that were on their way to a tunnel that has been replaced


class Websocket(Protocol):
    def send(self, data: bytes) -> None: ...

    def receive(self, timeout: float) -> str | bytes | None: ...


@dataclass(slots=True)
class _Call:
    caller: str
    count: int = 0  # of its answers so far
    kept: deque[tuple[Json, int]] = field(default_factory=deque)  # the latest, with their sizes
    kept_bytes: int = 0
    ended_at: float = math.inf

    def keep(self, answer: Json, size: int) -> None:
        self.kept.append((answer, size))
        self.count, self.kept_bytes = self.count + 1, self.kept_bytes + size
        while self.kept_bytes > _KEPT_BYTES:
            self.kept_bytes -= self.kept.popleft()[1]


class Tunnel:
    def __init__(
        self, websocket: Websocket, key_id: str, lenders: LenderRegistry, host: Host
    ) -> None:
        self._websocket = websocket
        self._key_id = key_id
        self._lenders = lenders
        self._host = host
        self._id = secrets.token_hex(8)
        self._calls: dict[str, _Call] = {}
        self._outbox: Queue[Json] = Queue()
        self._loan: Loan | None = None  # the latest
        self._listing = Listing(key_id, self._id, lenders, host)
        self._moving_since: float | None = None
        self._dismissal: str | None = None

    def run(self) -> None:
        relay = self._lenders.relay
        relay.tunnels[self._id] = self._deliver
        helpers = [gevent.spawn(self._quietly, work) for work in (self._read, self._write)]
        goodbye = None
        try:
            self._keep(lambda: any(helper.dead for helper in helpers))
        except LoanEnded as over:
            goodbye = str(over)
        finally:
            del relay.tunnels[self._id]
            gevent.killall(helpers)
            self._listing.withdraw(for_good=bool(goodbye))
            for name, call in list(self._calls.items()):
                relay.send(call.caller, GONE | {"call": name})
        if goodbye:
            log.info("Ended a loan of key %s: %s", self._key_id, goodbye)
            self._websocket.send(orjson.dumps({"goodbye": goodbye}))

    def _deliver(self, message: Json) -> None:
        """Takes a message from any process, without ever waiting for the lender."""
        if "dismiss" in message:
            self._dismissal = message["dismiss"]
        elif "generation" in message:
            self._calls[message["call"]] = _Call(message["from"])
            self._outbox.put({"call": message["call"], "generation": message["generation"]})
        elif "ask" in message:
            gevent.spawn(self._send_again, message["call"], message["from"], message["ask"])
        else:
            self._cancel(message["call"])

    def _send_again(self, name: str, caller: str, number: int) -> None:
        call, relay = self._calls.get(name), self._lenders.relay
        while call and 0 < call.count - number <= len(call.kept):
            relay.send(caller, call.kept[number - call.count][0])
            number += 1
        relay.send(caller, (ALIVE if call and number == call.count else GONE) | {"call": name})

    def _cancel(self, name: str) -> None:
        if (call := self._calls.pop(name, None)) and call.ended_at == math.inf:
            self._outbox.put({"call": name, "cancel": True})

    def _write(self) -> None:
        for frame in self._outbox:
            self._websocket.send(orjson.dumps(frame))

    def _read(self) -> None:
        while (received := self._websocket.receive(SILENCE_SECONDS)) is not None:
            frame = orjson.loads(received)
            if "offer" in frame or not self._loan:  # which must come first
                self._take_offer(Loan.model_validate(frame["offer"]))
            elif (call := self._calls.get(name := frame["call"])) and call.ended_at == math.inf:
                self._pass_on(name, call, frame, len(received))

    def _take_offer(self, loan: Loan) -> None:
        if self._loan and self._loan.instance != loan.instance:
            raise ValueError("a tunnel leads to one engine")
        self._loan = loan
        if self._outbox.empty():  # else it hears from us anyway
            self._outbox.put(self._listing.answer)

    def _pass_on(self, name: str, call: _Call, frame: Json, size: int) -> None:
        kind = "delta" if "delta" in frame else "end"
        answer = {"call": name, "number": call.count, kind: frame[kind]}
        call.keep(answer, size)
        if kind == "end":
            call.ended_at = time.monotonic()
        if not self._lenders.relay.send(call.caller, answer):
            self._cancel(name)

    def _quietly(self, work: Callable[[], None]) -> None:
        with contextlib.suppress(OSError, RuntimeError, *MALFORMED):  # it closed, or talks nonsense
            work()

    def _keep(self, is_broken: Callable[[], bool]) -> None:
        listing = self._listing
        while not is_broken():
            if reason := self._dismissal or self._host.why_barred():
                raise LoanEnded(reason)
            self._move_if_leaving()
            before = time.monotonic() - _KEPT_SECONDS  # Its caller's last word may have been lost.
            self._calls = {name: it for name, it in self._calls.items() if it.ended_at > before}
            ended_for = time.monotonic() - listing.ended_at if listing.ended_at else 0
            if ended_for > _LAST_CALLS_SECONDS and not self._calls:
                raise LoanEnded(
                    "" if self._moving_since else "Another lender has taken over this engine."
                )
            if self._loan:
                accepted = listing.accepted
                listing.keep(self._loan, OFFER_SECONDS / (4 if self._moving_since else 1))
                if listing.accepted != accepted:
                    self._outbox.put(listing.answer)
            gevent.sleep(_LOOK_SECONDS)

    def _move_if_leaving(self) -> None:
        if (seconds := self._host.seconds_to_move()) is None:
            return
        if self._moving_since is None:
            self._moving_since = time.monotonic()
            self._outbox.put({"move": True})
        elif time.monotonic() - self._moving_since > seconds:
            self._listing.withdraw(for_good=False)
