"""A model, and the backends that serve it."""

from collections.abc import Callable
from dataclasses import dataclass

from llm_server.cluster.backend import Backend
from llm_server.config.schema import ModelSettings
from llm_server.errors import Unavailable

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
        working = [it for it in self.backends if not (it.problem or it.drained)]
        if accepts:
            working = list(filter(accepts, working))
        return [it for it in working if not it.resting] or working

    @property
    def slots(self) -> int:
        return sum(backend.slots for backend in self.usable())

    @property
    def context_size(self) -> int | None:
        """The smallest, so that a request fits wherever it lands."""
        sizes = (backend.context_size(self.name) for backend in self.usable() or self.backends)
        return min(filter(None, sizes), default=None)

    def unavailable(self) -> Unavailable:
        return Unavailable(
            f"The model {self.name} is not available: {why_not(self.backends)}.",
            code="model_unavailable",
            retry_after=RECHECK_SECONDS,
        )


def why_not(backends: tuple[Backend, ...]) -> str:
    reasons = (f"{backend.label} {backend.problem or 'is drained'}" for backend in backends)
    return "; ".join(reasons) or "no backend serves it"
