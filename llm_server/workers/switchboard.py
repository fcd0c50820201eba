"""Puts a question about jobs to every process on every node, through their inboxes."""

import contextlib
from collections.abc import Callable
from itertools import count

import gevent
from gevent.queue import Empty, Queue

from llm_server.generation import Json
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.priority_queue import PriorityQueue

_PATIENCE_SECONDS = 1.0  # a process that has just died still has an inbox


class Switchboard:
    def __init__(self, queue: PriorityQueue, answer: Callable[[Json], list[Json]]) -> None:
        self._queue = queue
        self._answer = answer
        self._numbers = count()
        self._awaited: dict[int, Queue[list[Json]]] = {}

    def ask(self, question: Json, *, first_only: bool = False) -> list[Json]:
        found = self._answer(question)
        if found and first_only:
            return found
        number = next(self._numbers)
        answers = self._awaited[number] = Queue()
        try:
            message = {"question": question, "from": self._queue.owner, "number": number}
            with contextlib.suppress(QueueUnavailable, Empty):
                for _ in range(self._queue.post(message)):
                    found += answers.get(timeout=_PATIENCE_SECONDS)
                    if found and first_only:
                        break
        finally:
            del self._awaited[number]
        return found

    def receive(self, message: Json) -> None:
        if "question" in message:
            gevent.spawn(self._reply, message)  # grants must not wait behind it
        elif (answers := self._awaited.get(message["number"])) is not None:
            answers.put(message["answer"])

    def _reply(self, message: Json) -> None:
        reply = {"answer": self._answer(message["question"]), "number": message["number"]}
        with contextlib.suppress(QueueUnavailable):
            self._queue.post(reply, to=message["from"])
