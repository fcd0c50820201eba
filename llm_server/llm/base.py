"""What the rest of the server needs from an engine."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass
from typing import ClassVar

from llm_server.config.schema import BackendSettings
from llm_server.generation import Delta, Generation
from llm_server.sampling import Rules
from llm_server.wire.transport import Transport

Deltas = Generator[Delta, None, None]


@dataclass(frozen=True)
class EngineInfo:
    contexts: dict[str, int | None]  # each model's context size, where the engine tells
    slots: int | None = None


class LLMBackend(ABC):
    """One engine. Methods raise BackendError when it is at fault, InvalidRequest when it is not."""

    mode: ClassVar[str]
    rules: ClassVar[Rules]

    def __init__(self, settings: BackendSettings, transport: Transport) -> None:
        self.settings = settings
        self.transport = transport

    @abstractmethod
    def probe(self) -> EngineInfo:
        """Check that the engine can serve, and ask what it serves."""

    @abstractmethod
    def generate(self, generation: Generation) -> Deltas:
        """Stream a reply, ending each choice with a finish reason. Closing it stops the engine."""

    def tokenize(self, model: str, text: str) -> list[int] | None:
        """None if the engine does not share its tokenizer."""
        return None

    def count_prompt(self, generation: Generation) -> int | None:
        """The tokens that this prompt or chat takes up, or None if the engine cannot say."""
        tokens = self.tokenize(generation.model, "\n".join(generation.texts()))
        return None if tokens is None else len(tokens)

    def enforces(self, stop: tuple[str, ...]) -> bool:
        """Whether these are passed on, so that the engine ends by itself and reports its usage."""
        return False

    def can_continue(self, generation: Generation) -> bool:
        """Whether the engine can take over a reply that another began."""
        return True
