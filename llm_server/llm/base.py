"""What the rest of the server needs from an engine."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Protocol

from llm_server.features import FEATURES, Feature
from llm_server.generation import Delta, Generation, Json, Kind
from llm_server.llm.refusals import Refusals
from llm_server.sampling import Rules
from llm_server.tasks import Embedding, Outputs, Rerank
from llm_server.wire.endpoint import Endpoint
from llm_server.wire.failures import EngineRefusal

# The master reads the table of engines too, and must not import requests before gevent's patches.
if TYPE_CHECKING:
    from llm_server.wire.transport import Transport

DEFAULT_SLOTS = 16

Deltas = Generator[Delta, None, None]


class EngineSettings(Endpoint, Protocol):
    """An entry of the config's `cluster`, which describes each of these."""

    @property
    def mode(self) -> str | None: ...

    @property
    def model(self) -> str | None: ...

    @property
    def context_size(self) -> int | None: ...

    @property
    def stream_url(self) -> str | None: ...

    @property
    def do_sample(self) -> bool: ...

    @property
    def swaps_models(self) -> bool | None: ...


@dataclass(frozen=True)
class EngineInfo:
    contexts: dict[str, int | None]  # each model's context size, where the engine tells
    slots: int | None = None  # where the engine tells; else they are learned
    lacks: dict[str, frozenset[Feature]] = field(default_factory=dict)  # beyond its mode's
    kinds: dict[str, Kind] = field(default_factory=dict)  # of the models where that is known
    swaps_models: bool = False
    loaded: tuple[str, ...] | None = None  # where it loads models on demand, and tells
    is_hosted: bool = False  # then each probe counts against a limit
    is_catalogue: bool = False  # it lists a vendor's models, which are published only by name
    api_root: str = "/v1"
    remote: frozenset[str] = frozenset()  # models for which it only forwards to a service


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
    refusals: ClassVar[Refusals] = Refusals()
    names_stop: ClassVar[bool] = False  # whether it says at which stop string it ended

    def __init__(self, settings: EngineSettings, transport: "Transport") -> None:
        self.settings = settings
        self.transport = transport

    @property
    def lacks(self) -> frozenset[Feature]:
        return frozenset(FEATURES) - self.supports

    def recognises(self, listed: list[Json] | None) -> bool:
        """Whether this kind of engine is behind the URL, given its `/v1/models` if it has that.
        One that `owned_by` gives away need not say so."""
        return False

    @abstractmethod
    def probe(self) -> EngineInfo:
        """Check that the engine can serve, and ask what it serves."""

    @abstractmethod
    def generate(self, generation: Generation) -> Deltas:
        """Stream a reply, ending each choice with a finish reason. Closing it stops the engine."""

    def embed(self, batch: Embedding) -> Outputs:
        raise EngineRefusal("This model's engine makes no embeddings.")

    def rerank(self, batch: Rerank) -> Outputs:
        raise EngineRefusal("This model's engine does not rerank.")

    def load(self) -> Load | None:
        """None if the engine does not tell."""
        return None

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

    def stops_itself(self, generation: Generation) -> bool:
        """The same for one request, since some engines are not given them in a chat."""
        return self.enforces(generation.stop)

    def can_continue(self, generation: Generation) -> bool:
        """Whether the engine can take over a reply that another began."""
        return generation.messages is None or "prefill" in self.supports
