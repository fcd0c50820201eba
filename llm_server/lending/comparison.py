"""Makes up prompts, and measures how far a lender's replies to them are from our own engine's.

Both write greedily. Another quantisation of a model leaves our reply only where our engine was
nearly undecided, while another model picks tokens that ours finds unlikely. So the measure is the
regret: by how much our engine's choice was likelier than the lender's, where they first differ.
"""

import math
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

PROMPTS_PER_ROUND = 8

_MAX_REGRET = 0.2  # in nats for each token compared; docs/capacity.md has the measurements
_MAX_PROMPTS = 48
_TOLERANCE = 0.5  # A choice that is this close to our engine's is as good as it.
_UNLISTED_REGRET = 1.0  # beyond that of the last alternative that our engine listed
_USUAL_REGRET = 0.33  # of a difference, where our engine gives no probabilities

_PEOPLE = ("sailor", "nurse", "baker", "student", "farmer", "judge", "pilot", "painter", "miner")
_TRAITS = ("tired", "young", "curious", "famous", "nervous", "clever", "lonely", "stubborn")
_THINGS = ("map", "violin", "letter", "lantern", "engine", "coin", "mirror", "ladder", "clock")
_PLACES = ("harbour", "library", "desert", "kitchen", "forest", "station", "museum", "valley")
_TOPICS = ("volcanoes", "taxes", "honey", "chess", "glaciers", "vaccines", "opera", "bridges")
_FORMS = (
    "The {trait} {person} found a {thing} in the {place}, and at once",
    "When the {person} came back from the {place} without the {thing}, everyone",
    "A {person} who wants to understand {topic} should first",
    "What {topic} and a {thing} have in common is",
    '"Give me the {thing}," said the {trait} {person}. "I need it to',
    "In {year}, the {place} became known for its {topic}, because",
    "The {trait} {person} wrote a book about {topic}. Its main claim is that",
    "To repair a {thing} in the {place}, you will need",
)


class Token(NamedTuple):
    text: str
    alternatives: Mapping[str, float]  # with their log probabilities; empty if none were given


Pair = tuple[Sequence[Token], str]  # our engine's tokens and the lender's text, for one prompt


def made_up_prompt() -> str:
    """There are so many that no lender has the answers stored, and none holds a member's text."""
    words = {"person": _PEOPLE, "trait": _TRAITS, "thing": _THINGS, "place": _PLACES}
    chosen = {name: random.choice(among) for name, among in (words | {"topic": _TOPICS}).items()}
    return random.choice(_FORMS).format(year=random.randint(1700, 2020), **chosen)


def is_same_model(pairs: Sequence[Pair]) -> bool | None:
    """Returns None while more prompts are needed. The fewer there are, the clearer it must be."""
    margin = 2 / math.sqrt(len(pairs)) if len(pairs) < _MAX_PROMPTS else 0
    ratio = regret(pairs) / _MAX_REGRET
    if ratio <= 1 - margin:
        return True
    return False if ratio > 1 + margin and len(pairs) > PROMPTS_PER_ROUND else None


def regret(pairs: Iterable[Pair]) -> float:
    total, compared = 0.0, 0
    for tokens, text in pairs:
        rest = text.lstrip()  # Engines differ in whether a reply keeps its first space.
        for at, token in enumerate(tokens):
            compared += 1
            spelt = str.lstrip if at == 0 else str
            if not rest.startswith(spelt(token.text)):
                listed = {spelt(other): odds for other, odds in token.alternatives.items()}
                total += _regret_of(rest, listed)
                break
            rest = rest.removeprefix(spelt(token.text))
    return total / max(compared, 1)


def _regret_of(rest: str, alternatives: Mapping[str, float]) -> float:
    if len(alternatives) < 2:
        return _USUAL_REGRET
    chosen = max(
        (text for text in alternatives if text and rest.startswith(text)), key=len, default=""
    )
    odds = alternatives[chosen] if chosen else min(alternatives.values()) - _UNLISTED_REGRET
    return max(max(alternatives.values()) - odds - _TOLERANCE, 0)
