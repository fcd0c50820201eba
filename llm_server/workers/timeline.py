"""What happened to a request, step by step, for its row. It holds nothing that a member wrote."""

import math
import time
from operator import itemgetter

from llm_server.events import Finished
from llm_server.generation import Generation, Json
from llm_server.workers.attempt import (
    Attempt,
    BackendFailed,
    Completed,
    OutOfContext,
    Preempted,
    Rejected,
)
from llm_server.workers.job import Job

_TEMPLATE_TOKENS = 16  # by which an engine may stop short of its context


def timeline_of(job: Job, result: Finished | None) -> list[Json]:
    """docs/database.md describes the steps."""
    arrived = time.monotonic() - (time.time() - job.received)
    steps: list[Json] = [
        {
            "at": round(wait.began - arrived, 3),
            "seconds": round(wait.seconds, 3),
            "wait": wait.reason,
        }
        for wait in job.place.waits
    ]
    for attempt in job.attempts:
        step = {"at": round(attempt.began - arrived, 3), "seconds": round(attempt.seconds, 3)}
        steps.append(step | _details(attempt))
    if job.attempts and result:
        steps[-1] |= _ending(job, job.attempts[-1], result)
    return sorted(steps, key=itemgetter("at"))


def _ending(job: Job, last: Attempt, result: Finished) -> Json:
    prompt, cached = last.prompt_and_cached(result.usage)
    if cached < 0 and (rate := last.backend.stats.cache_hit_rate) is not None:
        cached = round(prompt * rate)
    ending: Json = {"prompt_tokens": prompt} | (
        {"cached_tokens": cached} if cached >= 0 and isinstance(job.task, Generation) else {}
    )
    if result.choices and last.result and isinstance(job.task, Generation):
        ending["finish_reason"] = reason = result.choices[0].reason
        written = result.usage.output / len(result.choices)
        if reason == "length" and 0 < job.task.max_tokens <= written:
            ending["limit"] = "client"
        elif reason == "length":
            room = (last.capabilities.context or math.inf) - result.usage.input - written
            ending["limit"] = "context" if room <= _TEMPLATE_TOKENS else "server"
    return ending


def _details(attempt: Attempt) -> Json:
    backend = attempt.backend
    details: Json = {
        "backend": backend.stored_name,
        "slots": backend.slots,
        "tokens": attempt.tokens,
    }
    if memory := backend.stats.memory:
        details["memory"] = round(min(memory.in_use / memory.size, 1), 3)
    if attempt.first_token:
        details["first_token"] = round(attempt.first_token - attempt.began, 3)
    if attempt.has_loaded_model:
        details["loaded_model"] = True
    match attempt.result:
        case Completed():
            return details | {"ended": "completed"}
        case OutOfContext():
            return details | {"ended": "out of context"}
        case Preempted():
            return details | {"ended": "paused"}
        case Rejected(reason):  # An engine's own words may quote the prompt.
            return details | {"ended": "refused", "reason": reason.code}
        case BackendFailed(error):
            return details | {"ended": "failed", "reason": str(error)}
        case _:
            return details | {"ended": "stopped"}
