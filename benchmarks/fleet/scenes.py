"""The fleets, their loads and their targets. Lengths are in words, which are tokens here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

_PAGED_BIG = {"step_ms": 20, "per_seq_ms": 0.5, "prefill": 8000, "kv": 50_000, "context": 16_000}
GPUS: dict[str, dict[str, float]] = {
    "big": {"step_ms": 15, "per_seq_ms": 0.5, "prefill": 20_000, "seqs": 32, "kv": 120_000},
    "mid": {"step_ms": 20, "per_seq_ms": 1, "prefill": 8_000, "seqs": 8, "kv": 75_000},
    "small": {"step_ms": 60, "per_seq_ms": 10, "prefill": 3_000, "seqs": 4, "kv": 30_000},
    # Those that have a context are paged, and serve the chat API.
    "paged-big": _PAGED_BIG,
    "paged-mid": {"step_ms": 28, "per_seq_ms": 1, "prefill": 4000, "kv": 22_000, "context": 16_000},
    "untold-big": _PAGED_BIG | {"tells_memory": False},
    "life-size-big": _PAGED_BIG | {"kv": 500_000, "context": 160_000},
}


@dataclass(frozen=True)
class Scene:
    gpus: tuple[str, ...]
    members: int
    pause: float  # mean seconds between a reply and the member's next turn
    preset: int = 300
    card: int = 3000
    past_turns: int = 0  # in each chat when the run begins
    kept_turns: int = 150  # a client drops older ones; this many still fit the context
    agent_replies: int = 0  # always going
    # By measure, ours ÷ the best peer's.
    targets: Mapping[str, float] = field(default_factory=lambda: {"mean": 1.05})
    improves_on: str | None = None  # the scene with the same load and only some of these GPUs
    warm_up: float = 15
    seconds: float = 25
    coders: tuple[int, ...] = ()  # the agent sessions of each
    scale: float = 0.1  # of life, for the tokens and times of a scene with coders
    longest_agent_pause: float = 6
    longest_wait: float = 60  # the target for an agent's turn

    def scaled(self, tokens: int) -> int:
        return round(tokens * self.scale)


_CODERS = Scene(
    ("paged-big",),
    members=10,
    pause=6,
    warm_up=30,
    seconds=90,
    coders=(6, 3, 2, 1),
    targets={"agent_turns": 1.4, "least_served": 0.8, "mean": 0.18, "first_token_p95": 0.1},
)

SCENES = {
    "coders": _CODERS,
    "coders-on-three": replace(
        _CODERS,
        gpus=("paged-big", "paged-mid", "paged-mid"),
        members=20,
        coders=(6, 6, 3, 2, 2, 1),
        targets={"agent_turns": 1.1, "least_served": 0.8, "mean": 0.3, "first_token_p95": 0.07},
    ),
    "few-coders": replace(
        _CODERS, coders=(2, 1), targets={"agent_turns": 0.97, "least_served": 0.8, "mean": 1.05}
    ),
    "quick-tools": replace(_CODERS, longest_agent_pause=0),
    "untold-memory": replace(_CODERS, gpus=("untold-big",)),
    "life-size": replace(
        _CODERS,
        gpus=("life-size-big",),
        pause=60,
        warm_up=150,
        seconds=300,
        scale=1,
        longest_agent_pause=60,
        longest_wait=300,
    ),
    "unequal": Scene(
        ("big", "small", "small"),
        members=14,
        pause=2,
        targets={"mean": 0.55, "p95": 0.4},
        improves_on="big-alone",
    ),
    "busy": Scene(("mid",) * 3, members=54, pause=1, targets={"mean": 1.05, "p95": 0.75}),
    "agent": Scene(
        ("mid",),
        members=6,
        pause=3,
        card=900,
        agent_replies=16,
        targets={"first_token_p95": 0.15, "agent_tokens": 0.6},
    ),
    "big-alone": Scene(("big",), members=14, pause=2),
    # The chats fit in the three caches together, and in no two.
    "all-needed": Scene(
        ("big", "mid", "small"), members=58, pause=1, targets={"mean": 1.05, "p95": 1}
    ),
    "light": Scene(("small",) * 4, members=6, pause=4),
    "no-cache": Scene(("mid",) * 2, members=24, pause=1, preset=0, card=0, kept_turns=0),
    "sliding": Scene(("mid",) * 2, members=30, pause=2, past_turns=10, kept_turns=10),
}
