"""What members and the agent ask. It follows from the seed, whatever a gateway does."""

import random
import string
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.fleet.scenes import Scene
from benchmarks.fleet.vllm_api import MODEL
from benchmarks.harness.jobs import Api, Job

_MESSAGE_WORDS, _MEMBER_TOKENS = 15, (30, 50)
_TASK_WORDS, _AGENT_TOKENS = 500, (300, 400)


@dataclass(frozen=True)
class Turn(Job):
    """The prompt ends in " w<cue>", from which the GPU counts on.

    So another request's reply is wrong, and so is a continued one that skips or repeats a token.
    """

    api: Api = Api.COMPLETION_STREAM
    context: str = "Hello"
    cue: int = 0

    @property
    def prompt(self) -> str:
        return f"{self.context} w{self.cue}"

    @property
    def expected_text(self) -> str:
        return "".join(f" w{self.cue + place}" for place in range(1, self.tokens + 1))

    def body(self) -> dict[str, Any]:
        return {"model": MODEL, "prompt": self.prompt, "max_tokens": self.tokens, "stream": True}


def users(seed: int, count: int) -> list[int]:
    """Drawn, because consecutive addresses could hash more evenly than real ones do."""
    return random.Random(f"{seed} users").sample(range(1, 2**24 - 1), count)


def member_turns(scene: Scene, seed: int, user: int) -> Iterator[Turn]:
    rng = random.Random(f"{seed} member {user}")
    opening = words(random.Random(f"{seed} preset"), scene.preset) + words(rng, scene.card)
    past = (words(rng, _MESSAGE_WORDS + sum(_MEMBER_TOKENS) // 2) for _ in range(scene.past_turns))
    history = deque(past, maxlen=scene.kept_turns)
    while True:
        message = words(rng, _MESSAGE_WORDS - 1)
        turn = _turn(rng, user, opening + "".join(history) + message, _MEMBER_TOKENS)
        yield turn
        history.append(f"{message} w{turn.cue}{turn.expected_text}")


def agent_turns(seed: int, user: int, lane: int) -> Iterator[Turn]:
    rng = random.Random(f"{seed} agent {lane}")
    while True:
        yield _turn(rng, user, words(rng, _TASK_WORDS), _AGENT_TOKENS)


def _turn(rng: random.Random, user: int, context: str, tokens: tuple[int, int]) -> Turn:
    cue = rng.randrange(1000, 9000)
    return Turn(tokens=rng.randint(*tokens), user=user, context=context.lstrip(), cue=cue)


def words(rng: random.Random, count: int) -> str:
    """Four characters each with the space, as a gateway that estimates tokens would expect."""
    letters = "".join(rng.choices(string.ascii_lowercase, k=3 * count))
    return "".join(f" {letters[at : at + 3]}" for at in range(0, len(letters), 3))
