"""What the whole cluster knows of a backend, and what one process has to add to that."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class BackendStats:
    learned_slots: int | None = None
    is_circuit_open: bool = False
    failures: int = 0  # of requests in a row
    has_hung: bool = False  # and has not answered since
    tokens_per_second: float = 0  # of one reply, at its usual load
    prompt_tokens_per_second: float = 0
    seconds_per_request: float = 0
    cache_hit_rate: float | None = None
    models: tuple[str, ...] = ()  # that it was last seen to serve
    current_model: str = ""  # of one that swaps them
    tokenizer_stalled_at: float = 0


@dataclass(slots=True)
class Changes:
    """Until the next heartbeat passes it on."""

    former_id: str = ""
    has_returned: bool = False  # after being down, so its old failures say nothing
    tokenizer_stalled: bool = False
