"""A model, and the backends that serve it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from llm_server.cluster.backend import Backend
from llm_server.cluster.offers import Needs, Offer, Trust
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

    def usable(self, accepts: Callable[[Backend], bool] | None = None) -> list[Backend]:
        """Resting backends are used only when no other can be, so that a request which makes every
        engine fail cannot close the model to everyone else."""
        working = [it for it in self.backends if it.is_working]
        if accepts:
            working = list(filter(accepts, working))
        return [it for it in working if not it.resting] or working

    @property
    def state(self) -> str:
        if not (usable := self.usable()):
            return "offline"
        return "failing" if all(it.is_failing or it.resting for it in usable) else "online"

    @property
    def slots(self) -> int:
        return sum(backend.slots for backend in self.regular.usable() or self.usable())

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
        offers = [self.offer_of(backend) for backend in self.backends]
        told = self.settings.kind or next((offer.kind for offer in offers if offer.kind), None)
        return told or kind_by_name(
            " ".join([self.name, *(offer.engine_model for offer in offers)])
        )

    def offer_of(self, backend: Backend) -> Offer:
        return backend.offers.get(self.name) or Offer(self.name)

    def able(self, features: frozenset[Feature]) -> Sequence[Backend]:
        """The backends that have the features, up or not."""
        return [it for it in self.backends if self.offer_of(it).has(features)]

    def check(self, features: frozenset[Feature]) -> None:
        """Refuses a request that no backend could honour. A paid API only helps with what the
        others can do, or anyone could reach it at once."""
        if (regular := self.regular).backends and not regular.able(features):
            fewest = min((features & self.offer_of(it).lacks for it in regular.backends), key=len)
            raise Unsupported(fewest)

    def contexts(
        self, features: frozenset[Feature] = frozenset(), *, even_down: bool = False
    ) -> list[int]:
        able = self.regular.able(features)
        counted = [it for it in able if it.is_working or (even_down and not it.drained)] or able
        return [size for it in counted if (size := self.offer_of(it).context)]

    def suited(self, needs: Needs) -> list[Backend]:
        return [it for it in self.able(needs.features) if self.offer_of(it).holds(needs.context)]

    def unavailable(self, needs: Needs | None = None) -> Unavailable:
        suited = tuple(self.suited(needs)) if needs else self.backends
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
