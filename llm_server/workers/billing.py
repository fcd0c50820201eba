"""Shares a request's tokens out among the attempts that made them, and works out what it costs."""

from typing import NamedTuple

from llm_server.events import Usage
from llm_server.workers.attempt import Attempt, Completed
from llm_server.workers.job import Job


class Share(NamedTuple):
    attempt: Attempt
    prompt_tokens: int
    response_tokens: int
    charge: int


class Bill(NamedTuple):
    shares: list[Share]  # The last is that of the last attempt.
    is_free: bool  # It ran only on its member's own GPUs, so it does not count as a use.

    @property
    def tokens(self) -> int:
        return sum(share.charge for share in self.shares)


def bill_of(job: Job, usage: Usage, waived: int) -> Bill:
    """A prompt is charged once, and counts for the first attempt of which something was kept."""
    written = _written(job.attempts, usage.output)
    if job.reply:
        reader = next((at for at, tokens in enumerate(written) if tokens), len(written) - 1)
        read = [usage.input * (at == reader) for at in range(len(written))]
    else:
        read = [it.counted_prompt_tokens * (it.result == Completed()) for it in job.attempts[:-1]]
        read.append(usage.input - sum(read))
    shares = []
    for attempt, prompt, reply in zip(job.attempts, read, written, strict=True):
        if prompt or reply or attempt is job.attempts[-1]:
            charge = (
                0 if job.caller.is_free_on(attempt.backend) else max(prompt - waived, 0) + reply
            )
            shares.append(Share(attempt, prompt, reply, charge))
    return Bill(shares, all(job.caller.is_free_on(share.attempt.backend) for share in shares))


def _written(attempts: list[Attempt], tokens: int) -> list[int]:
    """Returns each attempt's part of the reply. What a later one threw away counts for nobody."""
    parts = []
    for attempt in reversed(attempts):
        before = min(attempt.tokens_before, tokens)
        parts.append(tokens - before)
        tokens = before
    return parts[::-1]


def earns_credit(job: Job, attempt: Attempt) -> bool:
    """Whoever has no budget could make credit for a lender without end, and at no cost."""
    backend, key = attempt.backend, job.caller.key
    is_for_another = backend.lender_member and key and not job.caller.lends(backend)
    has_budget = key and key.daily_tokens is not None
    return bool(is_for_another and has_budget and not (attempt.is_suspect or backend.fault))
