"""What the rest of the server needs from an engine."""

import re
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, ClassVar

from llm_server.errors import InvalidRequest
from llm_server.events import Part, Reasoning, Text
from llm_server.features import FEATURES, Feature, Unsupported
from llm_server.generation import Delta, Generation, Json, Kind
from llm_server.llm.chat_form import ChatForm
from llm_server.llm.error_patterns import ErrorPatterns
from llm_server.llm.workarounds import Workaround
from llm_server.sampling import Rules
from llm_server.tasks import Embedding, Outputs, Rerank
from llm_server.text.prompts import continued
from llm_server.wire.endpoint import EngineSettings
from llm_server.wire.failures import EngineRefusal

# The master reads the table of engines too, and must not import requests before gevent's patches.
if TYPE_CHECKING:
    from llm_server.wire.transport import Transport

DEFAULT_SLOTS = 16

Deltas = Generator[Delta, None, None]


@dataclass(frozen=True)
class EngineInfo:
    contexts: dict[str, int | None]  # each model's context size, where the engine tells
    slots: int | None = None  # where the engine tells; else they are learned
    unsupported: dict[str, frozenset[Feature]] = field(default_factory=dict)  # beyond its mode's
    kinds: dict[str, Kind] = field(default_factory=dict)  # of the models where that is known
    thinkers: frozenset[str] = frozenset()  # the models that it says can think
    swaps_models: bool = False
    loaded: tuple[str, ...] | None = None  # where it loads models on demand, and tells
    is_hosted: bool = False  # then each probe counts against a limit
    is_catalogue: bool = False  # it lists a vendor's models, which are published only by name
    api_root: str = "/v1"
    remote: frozenset[str] = frozenset()  # models for which it only forwards to a service
    memory: int = 0  # tokens of KV memory, where the engine tells; else it is learned
    slot_memory: int = 0  # what any prompt takes of it, where each slot holds one


@dataclass(frozen=True)
class Load:
    """What an engine says that it is doing, for whichever callers."""

    running: int
    waiting: int
    prompt_tokens: float = 0  # since it started
    cached_tokens: float = 0


class LLMBackend(ABC):
    """One engine. Methods raise BackendError when it is at fault, InvalidRequest when it is not."""

    mode: ClassVar[str]
    rules: ClassVar[Rules]
    default_slots: ClassVar[int] = DEFAULT_SLOTS  # from which learning starts
    supports: ClassVar[frozenset[Feature]] = frozenset()  # it is sent no request that needs more
    owned_by: ClassVar[str | None] = None  # in its model list, if not its mode; "" if nothing tells
    error_patterns: ClassVar[ErrorPatterns] = ErrorPatterns()
    names_stop: ClassVar[bool] = False  # whether it says at which stop string it ended
    chat_form: ClassVar[ChatForm] = ChatForm()
    workarounds: ClassVar[Mapping[str, Workaround]] = MappingProxyType({})

    def __init__(self, settings: EngineSettings, transport: "Transport") -> None:
        self.settings = settings
        self.transport = transport
        self._learned: dict[str, frozenset[str]] = {}  # the workarounds of each model

    @property
    def unsupported(self) -> frozenset[Feature]:
        return frozenset(FEATURES) - self.supports

    def recognises(self, listed: list[Json] | None) -> bool:
        """Tells whether this kind of engine is behind the URL. `listed` is its list of models, if
        any."""
        return False

    @abstractmethod
    def probe(self) -> EngineInfo:
        """Checks that the engine can serve, and asks what it serves."""

    @abstractmethod
    def generate(self, generation: Generation) -> Deltas:
        """Streams a reply, ending each choice with a finish reason. Closing it stops the engine."""

    def embed(self, batch: Embedding) -> Outputs:
        raise EngineRefusal("This model's engine makes no embeddings.")

    def rerank(self, batch: Rerank) -> Outputs:
        raise EngineRefusal("This model's engine does not rerank.")

    def load(self) -> Load | None:
        """Returns None if the engine does not report its load."""
        return None

    def unload(self, models: list[str]) -> bool:
        """Frees their memory until the next request. Returns False if the engine cannot."""
        return False

    def tokenize(self, model: str, text: str) -> list[int] | None:
        """Returns None if the engine does not share its tokenizer."""
        return None

    def count_prompt(self, generation: Generation) -> int | None:
        """Returns the tokens of this prompt or chat, or None if the engine cannot count them."""
        tokens = self.tokenize(generation.model, "\n".join(generation.texts()))
        return None if tokens is None else len(tokens)

    def stops_itself(self, generation: Generation) -> bool:
        """Tells whether it is given the stop strings, so that it ends by itself and reports its
        usage."""
        return False

    def resume(self, generation: Generation, parts: list[Part]) -> Generation | None:
        """Returns the request that goes on after these parts, or None if this engine cannot."""
        if not parts:
            return generation
        is_chat = generation.messages is not None
        if not generation.is_resumable or (is_chat and "prefill" not in self.supports):
            return None
        text = "".join([part.text for part in parts if isinstance(part, Text)])
        reasoning = "".join([part.text for part in parts if isinstance(part, Reasoning)])
        is_still_thinking = all(isinstance(part, Reasoning) for part in parts)
        if text or (is_chat and is_still_thinking and self.chat_form.resumes_reasoning):
            return continued(generation, text, reasoning)
        return None

    def request_body(self, generation: Generation) -> Json:
        raise NotImplementedError("only an engine that has workarounds needs this")

    def adapted_body(self, generation: Generation) -> Json:
        in_force = self.workarounds_in_force(generation)
        if generation.options.thinking.needs_budget and "no thinking budget" in in_force:
            raise Unsupported(["thinking_budget"])
        return self._body_with(in_force, generation)

    def _body_with(self, workarounds: frozenset[str], generation: Generation) -> Json:
        body = self.request_body(generation)
        for name in filter(workarounds.__contains__, self.workarounds) if workarounds else ():
            body = self.workarounds[name].change(body)
        return body

    def workarounds_in_force(self, generation: Generation) -> frozenset[str]:
        return generation.workarounds | self._learned.get(generation.model, frozenset())

    def workaround_for(self, generation: Generation, refusal: InvalidRequest) -> str | None:
        """Names an untried workaround that answers this refusal and changes this request."""
        for name, workaround in self.workarounds.items():
            if name in generation.workarounds or not re.search(
                workaround.words, str(refusal), re.I
            ):
                continue
            with suppress(InvalidRequest):  # The refusal may be that of our own translation.
                body = self._body_with(generation.workarounds, generation)
                if workaround.change(body) != body:
                    return name
        return None

    def remember_workarounds(self, generation: Generation) -> None:
        """A first token shows that the request's workarounds have worked, so they are kept."""
        if lasting := {
            name for name in generation.workarounds if self.workarounds[name].is_lasting
        }:
            known = self._learned.get(generation.model, frozenset())
            self._learned[generation.model] = known | lasting
