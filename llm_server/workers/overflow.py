"""Keeps what a paid API takes within its budget for the day."""

import contextlib
import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

from llm_server.cluster.backend import Backend
from llm_server.database.budgets import add_tokens, set_aside
from llm_server.database.connection import DatabaseError, DatabaseThread
from llm_server.database.usage import day_of
from llm_server.generation import Generation
from llm_server.workers.attempt import Attempt
from llm_server.workers.job import Job
from llm_server.workers.preparation import Plan

_LEAST_REPLY = 256  # with less left than this, a reply would only be cut short


class Grant(NamedTuple):
    tokens: int = 0  # that were set aside
    reply_tokens: int | None = None  # for each choice, if that is less than was asked for


_FREE = contextlib.nullcontext(Grant())


def tokens_wanted(plan: Plan, made: int) -> range:
    """From the least with which it is worth starting, to the most that it could take."""
    prompt = (plan.prompt_tokens + made) * 5 // 4 + 16  # it may be only an estimate
    if not isinstance(task := plan.task, Generation):
        return range(prompt, prompt + 1)
    left = max(task.max_tokens - made, 1)
    return range(prompt + min(left, _LEAST_REPLY) * task.choices, prompt + left * task.choices + 1)


class Overflow:
    def __init__(self, database: DatabaseThread | None = None) -> None:
        self._database = database

    def budget_for(
        self, job: Job, backend: Backend, plan: Plan
    ) -> AbstractContextManager[Grant | None]:
        """Around an attempt. It gives None if the budget is spent, or cannot be read."""
        if backend.trust != "paid" or not self._database:
            return _FREE
        return self._paying(self._database, job, backend, plan)

    @contextlib.contextmanager
    def _paying(
        self, database: DatabaseThread, job: Job, backend: Backend, plan: Plan
    ) -> Iterator[Grant | None]:
        day, earlier = day_of(time.time()), len(job.attempts)
        grant = _grant(database, backend, day, plan, job.reply.tokens if job.reply else 0)
        try:
            yield grant
        finally:
            if grant:
                taken = sum(_taken_by(attempt, job) for attempt in job.attempts[earlier:])
                with contextlib.suppress(DatabaseError):  # then all that was set aside stays spent
                    database.run(add_tokens, backend.id, day, taken - grant.tokens)


def _grant(
    database: DatabaseThread, backend: Backend, day: str, plan: Plan, made: int
) -> Grant | None:
    if (budget := backend.settings.overflow_daily_tokens) is None:
        return Grant()
    wanted = tokens_wanted(plan, made)
    try:
        tokens = database.run(set_aside, backend.id, day, budget, wanted)
    except DatabaseError:
        return None
    if not tokens or tokens == wanted[-1] or not isinstance(plan.task, Generation):
        return Grant(tokens) if tokens else None
    shortfall = math.ceil((wanted[-1] - tokens) / plan.task.choices)
    return Grant(tokens, plan.task.max_tokens - made - shortfall)


def _taken_by(attempt: Attempt, job: Job) -> int:
    """The tokens that its engine has read and written."""
    if not (attempt.first_token or attempt.is_whole or job.waits.cancellation):
        return 0
    if job.reply is None:
        return attempt.prompt_tokens
    usage = job.reply.so_far().usage
    return usage.input + usage.output
