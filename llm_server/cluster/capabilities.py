"""What a request needs, and what a backend gives."""

from typing import Literal, NamedTuple

from llm_server.config.schema import BackendSettings
from llm_server.features import Feature
from llm_server.generation import Kind
from llm_server.llm.base import EngineInfo

Trust = Literal["own", "lent", "paid"]  # whose a backend is

_LATEST = ":latest"


class Requirements(NamedTuple):
    context: int = 0  # tokens of the prompt, and room for the reply
    features: frozenset[Feature] = frozenset()


class Capabilities(NamedTuple):
    engine_model: str  # what the engine calls the model
    context: int | None = None
    unsupported: frozenset[Feature] = frozenset()
    kind: Kind | None = None  # where the engine tells
    thinks: bool = False  # where the engine tells

    def has(self, features: frozenset[Feature]) -> bool:
        return self.unsupported.isdisjoint(features)

    def holds(self, tokens: int) -> bool:
        """Where the context's size is unknown, the engine is left to judge."""
        return self.context is None or tokens <= self.context


def spellings(name: str) -> tuple[str, str]:
    """Returns the name with and without Ollama's optional tag `:latest`."""
    return name, name.removesuffix(_LATEST) if name.endswith(_LATEST) else name + _LATEST


def capabilities_by_name(
    settings: BackendSettings, info: EngineInfo, unsupported: frozenset[Feature]
) -> dict[str, Capabilities]:
    named = settings.model or (settings.serve_as if len(info.contexts) != 1 else None)
    capabilities = {}
    for name in [named] if named else () if info.is_catalogue else info.contexts:
        listed = next((spelling for spelling in spellings(name) if spelling in info.contexts), name)
        context = settings.context_size or info.contexts.get(listed)
        unsupported_here = unsupported | info.unsupported.get(listed, frozenset())
        capabilities[settings.serve_as or name] = Capabilities(
            listed, context, unsupported_here, info.kinds.get(listed), listed in info.thinkers
        )
    return capabilities
