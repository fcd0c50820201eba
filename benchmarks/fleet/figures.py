"""What one gateway achieved in one scene."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from benchmarks.harness.client import Reply


@dataclass(frozen=True)
class Figures:
    """Times are in seconds. Those of replies are the members' alone."""

    mean: float
    p95: float
    first_token_p95: float
    finished: int  # within the window
    cut_off: int  # never finished, and counted at their age
    cache_hit_rates: list[float]  # by GPU
    cache_hit_rate: float
    shares: list[float]  # of the replies finished, by GPU
    agent_tokens: int
    agent_turns: float  # a second
    least_served: float  # the same, of one coder
    longest_wait: float  # of an agent's turn, for its first token
    errors: list[str]
    wrong: list[str]
    gpus_late: tuple[float, float]  # mean and p99
    load_late: tuple[float, float]


@dataclass(frozen=True)
class Window:
    start: float
    end: float

    def has(self, moment: float) -> bool:
        return self.start < moment <= self.end

    def waits(self, spans: Iterable[tuple[float, float]]) -> list[float]:
        """The whole length of each begun before the window's end, bar those of the warm-up.

        One begun in the warm-up counts if most of it came later, or if it outlasted the window.
        So the cold start stays out, and a starved request cannot.
        """
        return [
            until - since
            for since, until in spans
            if since < self.end and ((since + until) / 2 > self.start or until > self.end)
        ]

    def lateness(self, samples: Iterable[tuple[float, float]]) -> tuple[float, float]:
        inside = [late for at, late in samples if self.start <= at <= self.end]
        return mean(inside), percentile(inside, 99)


def mean(values: Sequence[float]) -> float:
    return statistics.fmean(values) if values else math.nan


def percentile(values: Sequence[float], rank: float) -> float:
    return sorted(values)[math.ceil(len(values) * rank / 100) - 1] if values else math.nan


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.nan


def has_failed(reply: Reply) -> bool:
    """As opposed to one that we cut off."""
    return reply.error is not None or (reply.answered and not reply.finished)


def is_wrong(reply: Reply) -> bool:
    """One that broke off must be right as far as it goes."""
    if reply.looks_complete:
        return not reply.is_right
    return not has_failed(reply) and not reply.job.expected_text.startswith(reply.text)
