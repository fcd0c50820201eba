"""Keeps what a paid API takes within its budget for the day."""

import contextlib
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import gevent
from gevent.lock import Semaphore

from llm_server.cluster.backend import Backend
from llm_server.database.budgets import add_tokens, set_aside
from llm_server.database.connection import DatabaseError, DatabaseThread
from llm_server.database.usage import day_of
from llm_server.text.charges import max_input_tokens
from llm_server.wire.failures import ConnectError
from llm_server.workers.attempt import Attempt, BackendFailed
from llm_server.workers.job import Job
from llm_server.workers.preparation import Plan

_SETTLING_SECONDS = 0.5
_LEAST_REPLY = 256  # with less left than this, a reply would only be cut short


class Grant(NamedTuple):
    tokens: int = 0  # that were set aside
    reply_tokens: int | None = None  # for each choice


_FREE = contextlib.nullcontext(Grant())


def tokens_wanted(job: Job, plan: Plan) -> range:
    """Returns the range from the least budget worth starting with to the most it could take."""
    prompt = _max_input(job, plan)
    if not (reply := job.reply):
        return range(prompt, prompt + 1)
    left, choices = max(reply.generation.max_tokens - reply.tokens, 1), reply.generation.choices
    return range(prompt + min(left, _LEAST_REPLY) * choices, prompt + left * choices + 1)


def _max_input(job: Job, plan: Plan) -> int:
    """Returns a bound, since a prompt may be several times as long as any estimate."""
    return max_input_tokens(plan.task) + (len(job.reply.text.encode()) if job.reply else 0)


class Overflow:
    def __init__(self, database: DatabaseThread) -> None:
        self._database = database
        self._corrections: list[tuple[str, str, int]] = []  # that SQL does not have yet
        self._settling = Semaphore()

    def settle(self) -> None:
        """Gives back what was set aside and not used. No reply waits for that."""
        with self._settling, contextlib.suppress(DatabaseError):
            while self._corrections:
                self._database.run(add_tokens, *self._corrections[0])
                del self._corrections[0]

    def budget_for(
        self, job: Job, backend: Backend, plan: Plan
    ) -> AbstractContextManager[Grant | None]:
        """Surrounds an attempt. It gives None if the budget is spent, or cannot be read."""
        return self._paying(job, backend, plan) if backend.trust == "paid" else _FREE

    @contextlib.contextmanager
    def _paying(self, job: Job, backend: Backend, plan: Plan) -> Iterator[Grant | None]:
        day, earlier = day_of(time.time()), len(job.attempts)
        if (budget := backend.settings.overflow_daily_tokens) is None:
            # The figure is then only shown, so the estimate serves better than a bound.
            grant, max_input = Grant(), plan.prompt_tokens
        elif found := self._set_aside(backend.id, day, budget, job, plan):
            grant, max_input = found, _max_input(job, plan)
        else:
            yield None
            return
        try:
            yield grant
        finally:
            taken = sum(_billed_tokens(attempt, max_input) for attempt in job.attempts[earlier:])
            self._corrections.append((backend.id, day, taken - grant.tokens))
            if not self._settling.locked():
                gevent.spawn(self.settle)

    def _set_aside(self, backend: str, day: str, budget: int, job: Job, plan: Plan) -> Grant | None:
        wanted = tokens_wanted(job, plan)
        self._settling.wait(_SETTLING_SECONDS)
        with contextlib.suppress(DatabaseError):
            if tokens := self._database.run(set_aside, backend, day, budget, wanted):
                return Grant(tokens, (tokens - _max_input(job, plan)) // plan.choices)
        return None


def _billed_tokens(attempt: Attempt, max_input: int) -> int:
    """Returns what the engine has read and written. Where it gave no count, the bound stands."""
    result = attempt.result
    is_unsent = isinstance(result, BackendFailed) and isinstance(result.error, ConnectError)
    if not attempt.first_token and (is_unsent or attempt.status not in (None, 200)):
        return 0
    return (attempt.counted_prompt_tokens or max_input) + attempt.tokens
