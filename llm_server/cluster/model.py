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
from llm_server.llm.kinds import kind_by_name

# How soon a backend that is down is checked again, and so when a refused client should return.
RECHECK_SECONDS = 1


@dataclass(frozen=True)
class Model:
    name: str
    settings: ModelSettings
    backends: tuple[Backend, ...]

    def usable(self) -> list[Backend]:
        return [backend for backend in self.backends if backend.is_working]

    @property
    def state(self) -> str:
        if not (usable := self.usable()):
            return "offline"
        return "failing" if all(it.is_failing or it.is_circuit_open for it in usable) else "online"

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

    def where(self, accepts: Callable[[Backend], bool]) -> "Model":
        kept = tuple(filter(accepts, self.backends))
        return self if len(kept) == len(self.backends) else replace(self, backends=kept)

    @property
    def own(self) -> "Model":
        return self.where(lambda backend: backend.trust == "own")

    @cached_property
    def regular(self) -> "Model":
        """Without its overflow, unless it has nothing else."""
        return self.where(lambda it: it.trust != "paid") if self.trusts - {"paid"} else self

    @property
    def context_size(self) -> int | None:
        """The largest that a request could have now."""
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
        return backend.capabilities.get(self.name) or Capabilities(self.name)

    def able(self, features: frozenset[Feature]) -> Sequence[Backend]:
        """The backends that have the features, up or not."""
        return [it for it in self.backends if self.capabilities_of(it).has(features)]

    def check(self, features: frozenset[Feature]) -> None:
        """Refuses a request that no backend could honour. A paid API only helps with what the
        others can do, or anyone could reach it at once."""
        if (regular := self.regular).backends and not regular.able(features):
            fewest = min(
                (features & self.capabilities_of(it).unsupported for it in regular.backends),
                key=len,
            )
            raise Unsupported(fewest)

    def contexts(
        self, features: frozenset[Feature] = frozenset(), *, even_down: bool = False
    ) -> list[int]:
        able = self.regular.able(features)
        counted = [it for it in able if it.is_working or (even_down and not it.drained)] or able
        return [size for it in counted if (size := self.capabilities_of(it).context)]

    def suited(self, requirements: Requirements) -> list[Backend]:
        return [
            it
            for it in self.able(requirements.features)
            if self.capabilities_of(it).holds(requirements.context)
        ]

    def unavailable(self, requirements: Requirements | None = None) -> Unavailable:
        suited = tuple(self.suited(requirements)) if requirements else self.backends
        what = "" if suited == self.backends else " for a request of this size or kind"
        return Unavailable(
            f"The model {self.name} is not available{what}: {why_not(suited)}.",
            code="model_unavailable",
            retry_after=RECHECK_SECONDS,
        )


def why_not(backends: tuple[Backend, ...]) -> str:
    reasons = (f"{backend.label} {_why_idle(backend)}" for backend in backends)
    return "; ".join(reasons) or "no backend serves it"


def _why_idle(backend: Backend) -> str:
    if backend.is_working and not backend.models:
        return "publishes no model until the admin names one"
    is_spent = backend.trust == "paid" and not backend.drained
    return backend.problem or ("has spent its budget for today" if is_spent else "is drained")
