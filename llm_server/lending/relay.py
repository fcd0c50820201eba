"""Carries a call between the process that has the request and the one that holds the tunnel.

Between two processes that is Redis's pub/sub, which stores nothing and may lose a message. So a
call's answers are numbered, and a gap ends it like any other broken connection. When a call is
quiet, the holder is asked whether it still has it: its lender may be back through another already.
"""

import contextlib
import math
import secrets
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from itertools import count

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
GONE: Json = {"gone": True}  # in place of an answer
ALIVE: Json = {"alive": True}


@dataclass(slots=True)
class _Call:
    holder: str
    about: Json  # in each message to the holder
    answers: "Queue[Json]" = field(default_factory=Queue)
    heard_at: float = math.inf
    unanswered: int = 0


class Relay:
    def __init__(self, messaging: Messaging) -> None:
        self.owner = messaging.owner
        self.tunnels: dict[str, Callable[[Json], None]] = {}  # those held here, by id
        self._messaging = messaging
        self._calls: dict[str, _Call] = {}

    def call(self, holder: str, tunnel: str, request: bytes) -> Generator[Json, None, None]:
        """Yields the lender's frames, up to the last. Closing the generator cancels the call."""
        name = secrets.token_hex(8)
        about = {"call": name, "tunnel": tunnel, "from": self.owner}
        self._calls[name] = call = _Call(holder, about)
        # Not in this greenlet, which may be interrupted in the middle of a word with Redis.
        starting = gevent.spawn(self._start, call, about | {"generation": orjson.Fragment(request)})
        is_over = False
        try:
            for number in count():
                answer = call.answers.get()
                if "gone" in answer or answer["number"] != number:
                    lost = BackendError("lost its tunnel")
                    raise lost if number else ConnectError("has no tunnel")
                is_over = "end" in answer
                yield answer
                if is_over:
                    return
        finally:
            del self._calls[name]
            if not is_over:
                starting.link(lambda _: self.send(holder, about | {"cancel": True}))

    def _start(self, call: _Call, message: Json) -> None:
        if not self.send(call.holder, message):
            call.answers.put(GONE)
        call.heard_at = time.monotonic()

    def send(self, owner: str, message: Json) -> bool:
        """Returns whether that process was listening."""
        if owner == self.owner:
            self._receive(message)
            return True
        with contextlib.suppress(QueueUnavailable):
            return self._messaging.publish(owner, message)
        return False

    def listen(self) -> None:
        try:
            if message := self._messaging.next_published():
                self._receive(message)
        except QueueUnavailable:
            for call in self._relayed():
                call.answers.put(GONE)
            gevent.sleep(_RETRY_SECONDS)

    def check(self) -> None:
        for call in self._relayed():
            if (now := time.monotonic()) - call.heard_at > _QUIET_SECONDS:
                call.heard_at, call.unanswered = now, call.unanswered + 1
                is_overdue = call.unanswered > SILENCE_SECONDS
                if is_overdue or not self.send(call.holder, call.about | {"ask": True}):
                    call.answers.put(GONE)

    def _relayed(self) -> list[_Call]:
        return [call for call in self._calls.values() if call.holder != self.owner]

    def _receive(self, message: Json) -> None:
        if "tunnel" not in message:
            if call := self._calls.get(message["call"]):
                call.heard_at, call.unanswered = time.monotonic(), 0
                if "alive" not in message:
                    call.answers.put(message)
        elif deliver := self.tunnels.get(message["tunnel"]):
            deliver(message)
        elif "generation" in message or "ask" in message:
            gevent.spawn(self.send, message["from"], GONE | {"call": message["call"]})
