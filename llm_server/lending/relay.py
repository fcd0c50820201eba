"""Carries a call between the process that has the request and the one that holds the tunnel.

Between two processes that is Redis's pub/sub, which stores nothing and may lose a message. So a
call's answers are numbered. When the next one is overdue the holder is asked for it, and sends
again what is missing. That also carries a reply through a restart of Redis.
"""

import math
import secrets
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field

import gevent
import orjson
from gevent.queue import Queue

from llm_server.errors import BackendError
from llm_server.generation import Json
from llm_server.lending.protocol import SILENCE_SECONDS
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.messaging import Messaging
from llm_server.wire.failures import ConnectError

_RETRY_SECONDS = 0.5
_QUIET_SECONDS = 0.5
_RESUBSCRIBING_SECONDS = 3  # After an outage, a process that does not listen may still be there.
GONE: Json = {"gone": True}  # in place of an answer
ALIVE: Json = {"alive": True}


@dataclass(slots=True)
class _Call:
    holder: str
    about: Json  # in each message to the holder
    answers: "Queue[Json]" = field(default_factory=Queue)
    heard_at: float = math.inf
    unanswered: int = 0
    next_number: int = 0


class Relay:
    def __init__(self, messaging: Messaging) -> None:
        self.owner = messaging.owner
        self.tunnels: dict[str, Callable[[Json], None]] = {}  # those held here, by id
        self._messaging = messaging
        self._calls: dict[str, _Call] = {}
        self._outage_at = -math.inf

    def call(self, holder: str, tunnel: str, request: bytes) -> Generator[Json, None, None]:
        """Yields the lender's frames, up to the last. At the end the holder is told to forget the
        call."""
        name = secrets.token_hex(8)
        about = {"call": name, "tunnel": tunnel, "from": self.owner}
        self._calls[name] = call = _Call(holder, about)
        # Not in this greenlet, which may be interrupted in the middle of a word with Redis.
        starting = gevent.spawn(self._start, call, about | {"generation": orjson.Fragment(request)})
        try:
            for answer in call.answers:
                if "gone" in answer:
                    lost = BackendError("lost its tunnel")
                    raise lost if call.next_number else ConnectError("has no tunnel")
                yield answer
                if "end" in answer:
                    return
        finally:
            del self._calls[name]
            starting.link(lambda _: self.send(holder, about | {"cancel": True}))

    def _start(self, call: _Call, message: Json) -> None:
        if not self.send(call.holder, message):
            call.answers.put(GONE)
        call.heard_at = time.monotonic()

    def send(self, owner: str, message: Json) -> bool:
        """Returns False if that process is gone. Otherwise the message has most likely arrived."""
        if owner == self.owner:
            self._receive(message)
            return True
        try:
            is_away = time.monotonic() - self._outage_at < _RETRY_SECONDS
            return is_away or self._messaging.publish(owner, message) or self._is_recovering
        except QueueUnavailable:
            self._outage_at = time.monotonic()
            return True

    @property
    def _is_recovering(self) -> bool:
        return time.monotonic() - self._outage_at < _RESUBSCRIBING_SECONDS

    def listen(self) -> None:
        try:
            if message := self._messaging.next_published():
                self._receive(message)
        except QueueUnavailable:
            self._outage_at = time.monotonic()
            gevent.sleep(_RETRY_SECONDS)

    def check(self) -> None:
        for call in [call for call in self._calls.values() if call.holder != self.owner]:
            if (now := time.monotonic()) - call.heard_at > _QUIET_SECONDS:
                call.heard_at, call.unanswered = now, call.unanswered + (not self._is_recovering)
                question = call.about | {"ask": call.next_number}
                if call.unanswered > SILENCE_SECONDS or not self.send(call.holder, question):
                    call.answers.put(GONE)

    def _receive(self, message: Json) -> None:
        if "tunnel" not in message:
            call = self._calls.get(message["call"])
            if call and message.get("number", call.next_number) == call.next_number:
                call.heard_at, call.unanswered = time.monotonic(), 0
                call.next_number += "number" in message
                if "alive" not in message:
                    call.answers.put(message)
        elif deliver := self.tunnels.get(message["tunnel"]):
            deliver(message)
        elif "generation" in message or "ask" in message:
            gevent.spawn(self.send, message["from"], GONE | {"call": message["call"]})
