"""The queue at one moment, and the waits that follow from it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson


class Pace(NamedTuple):
    """Sums over a model's recent requests, on all nodes. `seconds` is time spent holding a slot."""

    requests: float = 0
    seconds: float = 0
    tokens: float = 0

    @property
    def seconds_per_request(self) -> float:
        return self.seconds / self.requests if self.requests else _UNMEASURED_SECONDS

    @property
    def tokens_per_second(self) -> float:
        """Of one reply."""
        return self.tokens / self.seconds if self.seconds else 0


_UNMEASURED_SECONDS = 5.0


@dataclass
class Survey:
    processing: int = 0
    running: dict[str, int] = field(default_factory=dict)  # by backend
    waiting: Counter[str] = field(default_factory=Counter)  # by model
    pace: dict[str, Pace] = field(default_factory=dict)  # by model
    positions: dict[str, int] = field(default_factory=dict)  # by ticket, from 1

    @classmethod
    def parse(cls, backends: list[str], answer: list[Any]) -> "Survey":
        tickets, running, pace, lanes = answer
        survey = cls(running=dict(zip(backends, running, strict=True)))
        survey.pace = {model: Pace(*orjson.loads(sums)) for model, sums in pairs(pace).items()}
        for model, waiting, line, turns in lanes:
            survey.waiting[model] += waiting
            survey.positions.update(_positions(line, turns))
        survey.processing = tickets - survey.waiting.total()
        return survey

    def wait(self, model: str, position: int, slots: int) -> float:
        """Seconds until that place in line is served, if slots go on freeing as they have been."""
        return position * self.pace.get(model, Pace()).seconds_per_request / max(slots, 1)


def pairs(flat: list[str]) -> dict[str, str]:
    return dict(zip(flat[::2], flat[1::2], strict=True))


def _positions(line: list[str], turns: list[str]) -> dict[str, int]:
    """Play the fair schedule forward, as if every estimate of cost were right."""
    service_of = {turn[41:]: int(turn[7:23]) for turn in turns}
    order = []
    service = 0
    for entry in line:  # each client's tickets are together, and its oldest has the turn
        priority, _client, arrival, ticket_id, cost = entry.split(" ")
        service = service_of.get(ticket_id, service)
        order.append((priority, service, arrival, ticket_id))
        service += int(cost)
    return {entry[3]: position for position, entry in enumerate(sorted(order), 1)}
