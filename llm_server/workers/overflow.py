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
from llm_server.text.fitting import most_tokens
from llm_server.wire.failures import Unreachable
from llm_server.workers.attempt import Attempt
from llm_server.workers.job import Job
from llm_server.workers.preparation import Plan

_LEAST_REPLY = 256  # with less left than this, a reply would only be cut short
_TOKENS_PER_MEDIUM = 65_536  # vendors count up to about 48,000 for an image
_TOKENS_PER_INPUT = 16  # of a batch, beside its text


class Grant(NamedTuple):
    tokens: int = 0  # that were set aside
    reply_tokens: int | None = None  # for each choice, if that is less than was asked for


_FREE = contextlib.nullcontext(Grant())


def tokens_wanted(job: Job, plan: Plan) -> range:
    """From the least with which it is worth starting, to the most that it could take."""
    prompt = _most_read(job, plan)
    if not (reply := job.reply):
        return range(prompt, prompt + 1)
    left, choices = max(reply.generation.max_tokens - reply.tokens, 1), reply.generation.choices
    return range(prompt + min(left, _LEAST_REPLY) * choices, prompt + left * choices + 1)


def _most_read(job: Job, plan: Plan) -> int:
    """A bound, since a prompt may be several times as long as any estimate."""
    if isinstance(plan.task, Generation):
        written = len(job.reply.text.encode()) if job.reply else 0
        return most_tokens(plan.task, _TOKENS_PER_MEDIUM) + written
    return sum(len(text.encode()) + _TOKENS_PER_INPUT for text in plan.task.texts())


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
        # Without a budget the figure is only shown, so the estimate serves better than a bound.
        has_budget = backend.settings.overflow_daily_tokens is not None
        most_read = _most_read(job, plan) if has_budget else plan.prompt_tokens
        grant = _grant(database, backend, day, job, plan)
        try:
            yield grant
        finally:
            if grant:
                taken = sum(
                    _taken_by(attempt, job, most_read) for attempt in job.attempts[earlier:]
                )
                with contextlib.suppress(DatabaseError):  # then all that was set aside stays spent
                    database.run(add_tokens, backend.id, day, taken - grant.tokens)


def _grant(
    database: DatabaseThread, backend: Backend, day: str, job: Job, plan: Plan
) -> Grant | None:
    if (budget := backend.settings.overflow_daily_tokens) is None:
        return Grant()
    wanted = tokens_wanted(job, plan)
    try:
        tokens = database.run(set_aside, backend.id, day, budget, wanted)
    except DatabaseError:
        return None
    if not tokens or tokens == wanted[-1] or not isinstance(plan.task, Generation):
        return Grant(tokens) if tokens else None
    shortfall = math.ceil((wanted[-1] - tokens) / plan.task.choices)
    return Grant(tokens, plan.task.max_tokens - (job.reply.tokens if job.reply else 0) - shortfall)


def _taken_by(attempt: Attempt, job: Job, most_read: int) -> int:
    """The tokens that its engine has read and written. Where it gave no count, the bound stands."""
    is_refused = attempt.status not in (None, 200) or isinstance(attempt.failure, Unreachable)
    if is_refused and not attempt.first_token:
        return 0
    if job.reply is None:
        return attempt.prompt_tokens if attempt.is_whole else most_read
    counted = job.reply.prompt_tokens if attempt.is_whole else 0
    return counted + job.reply.tokens if counted else most_read + attempt.tokens
