"""What happened to a request, step by step, for its row. It holds nothing that a member wrote."""

import time
from operator import itemgetter

from llm_server.events import Finished
from llm_server.generation import Json
from llm_server.workers.attempt import (
    Attempt,
    BackendFailed,
    Completed,
    OutOfContext,
    Preempted,
    Rejected,
)
from llm_server.workers.job import Job

_MAX_STEPS = 40  # A large batch has hundreds, of which the first and the last are kept.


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
    if job.attempts and result and result.choices and job.attempts[-1].result:
        steps[-1]["finish_reason"] = result.choices[0].reason
    steps.sort(key=itemgetter("at"))
    del steps[_MAX_STEPS // 2 : -_MAX_STEPS // 2]
    return steps


def _details(attempt: Attempt) -> Json:
    details: Json = {"backend": attempt.backend.label, "tokens": attempt.tokens}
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
