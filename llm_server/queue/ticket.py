"""What the queue knows of a request, which is never its text."""

import hashlib
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

UNLIMITED = -1

# What a pause would lose: nothing, work that must be done again, or too much to be allowed.
PauseCost = Literal["nothing", "work", "refused"]

Capacity = list[tuple[str, int]]  # backends, each with the slots to assume if Redis knows none


@dataclass
class Ticket:
    id: str
    request: str  # the request's id, which a ticket that replaces this one shares
    owner: str
    model: str
    priority: int
    client: str  # whose fair share pays: the key, else the address
    holder: str = ""  # whose limit of simultaneous requests it counts against
    key: str = ""  # the account that it is charged to
    key_account: str = ""  # a second one, of a key that is not its member's first
    cost: int = 1  # an estimate, corrected at release
    prefix_hashes: list[str] = field(default_factory=list)
    replaces: str = ""  # a ticket that got a slot it could not use; this one goes to the front
    backends: Capacity = field(default_factory=list)
    own_backends: list[str] = field(default_factory=list)  # those that its own member lends
    lane: str = ""
    arrival: str = ""  # by Redis's clock; empty until admitted
    backend: str = ""  # empty until granted
    prompt: int = 0  # tokens
    reply: int = 0  # tokens, as far as can be told
    size: int = 0  # tokens of context that it may come to hold
    suffix_hashes: list[str] = field(default_factory=list)
    prefix_profile: str = ""
    session_hash: str = ""  # of the id that its client gives the conversation
    opening: str = ""  # a hash of the tools and system message, which a client's sessions share
    opening_tokens: int = 0
    max_memory_wait: float = 0  # the most seconds for which it may be held for memory
    max_pass_seconds: float = 30  # the most seconds for which it may pass up a free slot
    is_overdue: bool = False  # It was held for that long, and has left for a lane that is not.
    pause_cost: PauseCost = "refused"
    paused: bool = False  # The replaced ticket was preempted, so this one must wait.
    spent: int = 0  # the true cost of that ticket
    user: str = ""  # set where the client's share is to be shared out among its users

    def aim_at(self, backends: Capacity) -> None:
        self.backends = backends
        names = sorted(backend for backend, _ in backends)
        kind = (self.model, names, self.is_overdue, self.own_backends)
        self.lane = hashlib.blake2b(repr(kind).encode(), digest_size=8).hexdigest()

    def stop_waiting_for_memory(self) -> None:
        self.max_memory_wait, self.is_overdue = 0, True


@dataclass
class Limits:
    waiting: int
    held: int = UNLIMITED
    uses: int = UNLIMITED
    daily_tokens: int = UNLIMITED
    per_minute: int = UNLIMITED
    reserve: int = 0  # tokens that count against the day's budget until the true number is known
    waived_share: float = 0  # of the tokens that repeat its last turn, which are not set aside
    holder: str = ""  # whose requests `held` limits
    of_key: "Limits | None" = None  # the tighter ones of the key that `holder` there names

    def drop_quotas(self) -> None:
        self.uses, self.daily_tokens, self.reserve = UNLIMITED, UNLIMITED, 0


@dataclass(slots=True)
class AttemptStats:
    first_token: float
    seconds: float
    tokens: int
    prompt: int
    cached: int = -1  # of the prompt; -1 if the engine did not say
    ends_in_call: bool = False


class Release(NamedTuple):
    cost: int = 0
    tokens: int | None = None  # None if the request does not count against its key
    stats: AttemptStats | None = None


def cost_of(prompt_tokens: int, output_tokens: int) -> int:
    """Output is made a token at a time, so it keeps a slot busy for longer than input does."""
    return prompt_tokens + 2 * output_tokens
