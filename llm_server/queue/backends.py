"""What a process tells the queue about backends, and hears back."""

import time
from dataclasses import dataclass
from typing import Literal, NamedTuple

from llm_server.cluster.backend import Backend, BackendStats, Changes, MemoryUse
from llm_server.generation import Json

# "answering" is of one that had hung. "blameless" takes back a failure that the request caused.
# "suspect" asks for a check of a lent backend.
HealthEvent = Literal["failed", "hung", "answering", "blameless", "suspect", "recovered"]


@dataclass(slots=True)
class Registration:
    id: str
    slots: int = 0  # 0 if this process cannot tell yet
    learns: bool = False  # then `slots` is only where learning starts
    models: tuple[str, ...] = ()
    former_id: str = ""
    has_returned: bool = False
    tokenizer_stalled: bool = False
    swaps: bool | None = None  # None if this process cannot tell yet
    loaded: list[str] | None = None
    probed_ago: float = 0
    is_own: bool = False  # Only then is its memory managed.
    memory: int | None = None  # 0 if the engine does not tell; None if this process cannot yet
    slot_memory: int = 0
    is_proven: bool = True

    @classmethod
    def of(cls, backend: Backend, changes: Changes) -> "Registration":
        slots = backend.slots if backend.engine or backend.known_slots else 0
        models = () if backend.problem else tuple(backend.models)
        flags = (changes.former_id, changes.has_returned, changes.tokenizer_stalled)
        registration = cls(backend.id, slots, not backend.known_slots, models, *flags)
        registration.is_proven = backend.is_proven
        if not backend.problem:
            registration.swaps, registration.loaded = backend.swaps_models, backend.loaded
            registration.probed_ago = time.monotonic() - backend.probed_at
            is_elsewhere = backend.lender_member or backend.info.is_hosted
            registration.is_own = backend.trust == "own" and not is_elsewhere
            registration.memory, registration.slot_memory = (
                backend.info.memory,
                backend.info.slot_memory,
            )
        return registration


class Silent(NamedTuple):
    """Counts a backend's tickets that have had no token yet."""

    all: int
    overdue: int  # They should have had one.
    long: int  # Their prompts take an engine several steps to read.
    sliced: int


class Observation(NamedTuple):
    """A backend's tickets, over all processes."""

    silent: Silent
    running: int
    is_awaited: bool
    slots: int
    notes: str


def stats_of(record: Json, now: float) -> BackendStats:
    speed = record.get("speed") or {}
    # The engine's own count, where it keeps one, knows of evictions and of shared presets.
    expected_hits = speed["cached"] / speed["read"] if speed.get("read") else None
    return BackendStats(
        learned_slots=record.get("learned"),
        is_circuit_open=now < record.get("open_until", 0),
        failures=record.get("failures", 0),
        failed_ago=now - record.get("failed_at", now),
        served=record.get("served", 0),
        suspected_at=record.get("suspected_at", 0),
        has_hung=bool(record.get("hung")),
        tokens_per_second=_rate(speed.get("step")),
        prompt_tokens_per_second=_rate(speed.get("prefill")),
        seconds_per_request=speed.get("hold", 0),
        cache_hit_rate=record.get("hit_rate", expected_hits),
        models=tuple(record.get("models", ())),
        current_model=record.get("current", ""),
        memory=MemoryUse(*map(int, use)) if (use := record.get("memory_use")) else None,
        tokenizer_stalled_at=record.get("tokenizer_stalled_at", 0),
    )


def _rate(seconds: float | None) -> float:
    return 0 if seconds is None else 1 / max(seconds, 1e-6)
