"""Finds how many requests an engine runs at once: fewer when they wait inside it, where priorities
do nothing, and more when they wait in our queue while it has room."""

import math
from dataclasses import dataclass

from llm_server.llm.base import Load

MAX_SLOTS = 1024

_CONVINCING = 4  # waiting requests, summed over samples in a row; one sample gives at most half
_CROWDED = 0.7  # of its slots; headroom may keep the rest idle
_FIRST_PAUSE, _MAX_PAUSE = 10, 300  # seconds before a known ceiling is tried again
_TRY_SECONDS = 2
_SAME_STREAK_SECONDS = 5


@dataclass
class Notes:
    """What one sample leaves for the next, which another process may take."""

    at: float = 0
    evidence: int = 0
    most_running: int = 0  # while that evidence was gathered
    ceiling: int = 0  # the most that the engine would run; 0 until it has been met
    pause: float = 0
    next_try: float = 0
    prompt_tokens: float = 0
    cached_tokens: float = 0
    recent_prompt: float = 0
    recent_cached: float = 0


def learn_slots(slots: int, load: Load, is_awaited: bool, notes: Notes, now: float) -> int:
    if not load.waiting or now - notes.at > _SAME_STREAK_SECONDS:
        notes.evidence = notes.most_running = 0
    notes.at = now
    if load.waiting:
        # One that runs nothing is loading or hung, which says nothing of its slots.
        return _fewer(slots, load, notes, now) if load.running else slots
    if notes.ceiling:
        return _try_ceiling(slots, load, is_awaited, notes, now)
    is_crowded = is_awaited and load.running >= _CROWDED * slots
    return min(math.ceil(1.5 * slots), MAX_SLOTS) if is_crowded else slots


def _try_ceiling(slots: int, load: Load, is_awaited: bool, notes: Notes, now: float) -> int:
    """Adds a few slots, and takes them back unless the engine is seen to use them. A slot that does
    not exist would come out of the headroom."""
    if load.running > notes.ceiling:
        notes.ceiling, notes.pause = load.running, 0
        notes.next_try = now if load.running >= slots else now + _TRY_SECONDS
    if is_awaited and load.running >= slots and now >= notes.next_try:
        notes.next_try = now + _TRY_SECONDS
        return min(slots + max(slots // 8, 1), MAX_SLOTS)
    if slots > notes.ceiling and now >= notes.next_try:
        return _settle(notes.ceiling, notes, now)
    return slots


def _fewer(slots: int, load: Load, notes: Notes, now: float) -> int:
    """A request waits for a moment even in an engine with room, so one sample proves nothing."""
    is_growing = load.running > notes.most_running
    notes.most_running = max(notes.most_running, load.running)
    is_past_ceiling = load.running <= notes.ceiling < slots
    notes.evidence += _CONVINCING // 2 if is_past_ceiling else min(load.waiting, _CONVINCING // 2)
    if is_growing or notes.evidence < _CONVINCING or notes.most_running >= slots:
        return slots
    return _settle(notes.most_running, notes, now)


def _settle(ceiling: int, notes: Notes, now: float) -> int:
    notes.ceiling, notes.evidence, notes.most_running = ceiling, 0, 0
    notes.pause = min(max(2 * notes.pause, _FIRST_PAUSE), _MAX_PAUSE)
    notes.next_try = now + notes.pause
    return notes.ceiling


def learn_hit_rate(load: Load, notes: Notes) -> float | None:
    """Returns the share of recent prompt tokens that the engine found in its cache, if it counts
    them."""
    if load.prompt_tokens < notes.prompt_tokens:  # it has restarted
        notes.prompt_tokens = notes.cached_tokens = 0
    if read := load.prompt_tokens - notes.prompt_tokens:
        notes.recent_prompt = 0.9 * notes.recent_prompt + read
        notes.recent_cached = 0.9 * notes.recent_cached + load.cached_tokens - notes.cached_tokens
    notes.prompt_tokens, notes.cached_tokens = load.prompt_tokens, load.cached_tokens
    return notes.recent_cached / notes.recent_prompt if notes.recent_prompt else None
