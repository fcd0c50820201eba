"""Carries a call between the process that has the request and the one that holds the tunnel.

Between two processes that is Redis's pub/sub, which stores nothing and may lose a message. So a
call's answers are numbered, and a gap ends it like any other broken connection.
"""

import contextlib
import secrets
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from itertools import count

import gevent
import orjson
from gevent.queue import Queue

from llm_server.errors import BackendError
from llm_server.generation import Json
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.priority_queue import PriorityQueue
from llm_server.wire.failures import Unreachable

_RETRY_SECONDS = 0.5
GONE: Json = {"gone": True}  # in place of an answer


@dataclass(slots=True)
class _Call:
    backend: str
    holder: str
    answers: "Queue[Json]" = field(default_factory=Queue)


class Relay:
    def __init__(self, queue: PriorityQueue) -> None:
        self.owner = queue.owner
        self.tunnels: dict[str, Callable[[Json], None]] = {}  # those held here, by id
        self._queue = queue
        self._calls: dict[str, _Call] = {}

    def call(
        self, backend: str, holder: str, tunnel: str, request: bytes
    ) -> Generator[Json, None, None]:
        """The lender's frames, up to the one that ends the call. Closing it cancels the call."""
        name = secrets.token_hex(8)
        self._calls[name] = call = _Call(backend, holder)
        about = {"call": name, "tunnel": tunnel, "from": self.owner}
        # Not in this greenlet, which may be interrupted in the middle of a word with Redis.
        starting = gevent.spawn(self._start, call, about | {"generation": orjson.Fragment(request)})
        is_over = False
        try:
            for number in count():
                answer = call.answers.get()
                if "gone" in answer or answer["number"] != number:
                    raise (
                        BackendError("lost its tunnel") if number else Unreachable("has no tunnel")
                    )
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

    def send(self, owner: str, message: Json) -> bool:
        """Returns whether that process was listening."""
        if owner == self.owner:
            self._receive(message)
            return True
        with contextlib.suppress(QueueUnavailable):
            return self._queue.publish(owner, orjson.dumps(message))
        return False

    def listen(self) -> None:
        try:
            if message := self._queue.published():
                self._receive(message)
        except QueueUnavailable:
            self.give_up_on(lambda _: True)
            gevent.sleep(_RETRY_SECONDS)

    def give_up_on(self, is_lost: Callable[[str], bool]) -> None:
        """End the calls to these backends that pass through another process."""
        for call in self._calls.values():
            if call.holder != self.owner and is_lost(call.backend):
                call.answers.put(GONE)

    def _receive(self, message: Json) -> None:
        if "tunnel" not in message:
            if call := self._calls.get(message["call"]):
                call.answers.put(message)
        elif deliver := self.tunnels.get(message["tunnel"]):
            deliver(message)
        elif "generation" in message:
            gevent.spawn(self.send, message["from"], GONE | {"call": message["call"]})
