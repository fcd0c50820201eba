"""A model, and the backends that serve it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from llm_server.cluster.backend import Backend
from llm_server.cluster.capabilities import Capabilities, Requirements, Trust
from llm_server.config.schema import ModelSettings
from llm_server.errors import Unavailable
from llm_server.features import Feature, Unsupported
from llm_server.generation import Kind
from llm_server.llm.listing import kind_by_name

# When a client should try again. Some try only five times, and an engine must be able to load.
RESTART_SECONDS = 30


@dataclass(frozen=True)
class Model:
    name: str
    settings: ModelSettings
    backends: tuple[Backend, ...]
    base: str = ""  # the model of which this one is a preset

    @property
    def pool(self) -> str:
        """The name under which it is queued and its backends serve it."""
        return self.base or self.name

    def usable(self) -> list[Backend]:
        return [backend for backend in self.backends if backend.is_working]

    @property
    def state(self) -> str:
        if not (usable := self.usable()):
            return "offline"
        is_failing = all(backend.is_failing or backend.is_circuit_open for backend in usable)
        return "failing" if is_failing else "online"

    @property
    def slots(self) -> int:
        return sum(backend.slots for backend in self.shown_backends())

    def shown_backends(self) -> list[Backend]:
        """Returns those whose slots and speed the public figures count."""
        usable = self.regular.usable() or self.usable()
        return [backend for backend in usable if not backend.is_circuit_open] or usable

    @cached_property
    def trusts(self) -> frozenset[Trust]:
        return frozenset(backend.trust for backend in self.backends)

    @property
    def is_only_lent(self) -> bool:
        return bool(self.backends) and all(backend.lender_member for backend in self.backends)

    def where(self, accepts: Callable[[Backend], bool]) -> "Model":
        kept = tuple(filter(accepts, self.backends))
        return self if len(kept) == len(self.backends) else replace(self, backends=kept)

    @property
    def own(self) -> "Model":
        return self.where(lambda backend: backend.trust == "own")

    @cached_property
    def regular(self) -> "Model":
        """The model without its paid backends, unless it has no others."""
        has_others = self.trusts - {"paid"}
        return self.where(lambda backend: backend.trust != "paid") if has_others else self

    @property
    def context_size(self) -> int | None:
        """The largest context that a request could have now."""
        return max(self.contexts(), default=None)

    @cached_property
    def kind(self) -> Kind:
        capabilities = [self.capabilities_of(backend) for backend in self.backends]
        told = self.settings.kind or next(
            (capabilities.kind for capabilities in capabilities if capabilities.kind), None
        )
        return told or kind_by_name(
            " ".join([self.name, *(capabilities.engine_model for capabilities in capabilities)])
        )

    def capabilities_of(self, backend: Backend) -> Capabilities:
        return backend.capabilities.get(self.pool) or Capabilities(self.pool)

    def able(self, features: frozenset[Feature]) -> Sequence[Backend]:
        """Returns the backends that support the features, up or not."""
        return [backend for backend in self.backends if self.capabilities_of(backend).has(features)]

    def check(self, features: frozenset[Feature]) -> None:
        """Refuses a request that no backend could honour. A paid API only helps with what the
        others can do, or anyone could reach it at once."""
        if (regular := self.regular).backends and not regular.able(features):
            lacking = (self.capabilities_of(backend).unsupported for backend in regular.backends)
            fewest = min((features & unsupported for unsupported in lacking), key=len)
            raise Unsupported(fewest)

    def contexts(
        self, features: frozenset[Feature] = frozenset(), *, even_down: bool = False
    ) -> list[int]:
        able = self.regular.able(features)
        counted = [
            backend for backend in able if backend.is_working or (even_down and not backend.drained)
        ] or able
        return [size for backend in counted if (size := self.capabilities_of(backend).context)]

    def suited(self, requirements: Requirements) -> list[Backend]:
        able, tokens = self.able(requirements.features), requirements.context
        return [backend for backend in able if self.capabilities_of(backend).holds(tokens)]

    def unavailable(self, requirements: Requirements | None = None) -> Unavailable:
        suited = tuple(self.suited(requirements)) if requirements else self.backends
        what = "" if suited == self.backends else " for a request of this size or kind"
        message = f"The model {self.name} is not available{what}: {why_not(suited)}."
        return Unavailable(message, code="model_unavailable", retry_after=RESTART_SECONDS)


def why_not(backends: tuple[Backend, ...]) -> str:
    reasons = (f"{backend.label} {_why_idle(backend)}" for backend in backends)
    return "; ".join(reasons) or "no backend serves it"


def _why_idle(backend: Backend) -> str:
    if backend.is_working and not backend.models:
        return "publishes no model until the admin names one"
    is_spent = backend.trust == "paid" and not backend.drained
    return backend.problem or ("has spent its budget for today" if is_spent else "is drained")
