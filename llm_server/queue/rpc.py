"""Puts a question to every process on every node, through their inboxes."""

import contextlib
import time
from collections.abc import Callable, Iterator
from itertools import count

import gevent
from gevent.queue import Empty, Queue

from llm_server.generation import Json
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.messaging import Messaging

# Orders, to which a process that has obeyed gives one entry.
CHANGED: Json = {"changed": True}  # read SQL again
LOANS: Json = {"loans": True}  # read the registry of lent GPUs again
FLUSH: Json = {"flush": True}  # empty the journal
CONFIRM_SECONDS = 5

_TIMEOUT_SECONDS = 1.0  # a process that has just died still has an inbox


class ClusterRpc:
    def __init__(self, messaging: Messaging, answer: Callable[[Json], list[Json]]) -> None:
        self._messaging = messaging
        self._answer = answer
        self._numbers = count()
        self._awaited: dict[int, Queue[list[Json]]] = {}

    def ask(self, question: Json, *, first_only: bool = False) -> list[Json]:
        found = self._answer(question)
        if found and first_only:
            return found
        with contextlib.suppress(QueueUnavailable, Empty):
            for answer in self._answers(question, _TIMEOUT_SECONDS):
                found += answer
                if found and first_only:
                    break
        return found

    def announce_change(self, order: Json = CHANGED) -> bool:
        """Returns whether every process has obeyed."""
        is_confirmed = bool(self._answer(order))
        try:
            return all(list(self._answers(order, CONFIRM_SECONDS))) and is_confirmed
        except (QueueUnavailable, Empty):
            return False

    def _answers(self, question: Json, seconds: float) -> Iterator[list[Json]]:
        number, deadline = next(self._numbers), time.monotonic() + seconds
        answers = self._awaited[number] = Queue()
        try:
            message = {"question": question, "from": self._messaging.owner, "number": number}
            for _ in range(self._messaging.post(message)):
                yield answers.get(timeout=max(deadline - time.monotonic(), 0))
        finally:
            del self._awaited[number]

    def receive(self, message: Json) -> None:
        if "question" in message:
            gevent.spawn(self._reply, message)  # grants must not wait behind it
        elif (answers := self._awaited.get(message["number"])) is not None:
            answers.put(message["answer"])

    def _reply(self, message: Json) -> None:
        reply = {"answer": self._answer(message["question"]), "number": message["number"]}
        with contextlib.suppress(QueueUnavailable):
            self._messaging.post(reply, to=message["from"])
