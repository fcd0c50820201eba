"""What a request needs, and what a backend gives."""

from typing import NamedTuple

from llm_server.generation import Feature


class Needs(NamedTuple):
    context: int = 0  # tokens of the prompt, and room for the reply
    features: frozenset[Feature] = frozenset()


class Offer(NamedTuple):
    engine_model: str  # what the engine calls the model
    context: int | None = None
    lacks: frozenset[Feature] = frozenset()

    def has(self, features: frozenset[Feature]) -> bool:
        return self.lacks.isdisjoint(features)

    def holds(self, tokens: int) -> bool:
        """A context of unknown size is left to judge for itself."""
        return self.context is None or tokens <= self.context
