"""The engine on a lender's own machine, found out as the server finds out any."""

import contextlib
import hashlib
import platform
from itertools import islice

import gevent

from llm_server.cluster.capabilities import capabilities_by_name, spellings
from llm_server.config.schema import BackendSettings
from llm_server.errors import MALFORMED, BackendError, InvalidRequest, SetupError
from llm_server.lending.protocol import MAX_MODELS, MAX_SLOTS, VERSION, LentModel, Loan
from llm_server.llm.base import EngineInfo, LLMBackend
from llm_server.llm.detection import connect
from llm_server.llm.listing import kind_by_name
from llm_server.util.deadlines import give_up_after
from llm_server.wire.failures import ConnectError
from llm_server.wire.transport import Transport

_CONNECT_SECONDS = 5
_PROBE_SECONDS = 5
_UNLOAD_SECONDS = 30
_TOLD_FEATURES = frozenset({"tools", "images"})  # which a server of any release knows


class OwnEngine:
    def __init__(self, settings: BackendSettings) -> None:
        whose = f"{platform.node()} {settings.address} {settings.model} {settings.serve_as}"
        self.loan = Loan(instance=hashlib.sha256(whose.encode()).hexdigest()[:8], state="down")
        self.engine: LLMBackend | None = None
        self.names: dict[str, str] = {}  # the engine's, by those that are offered
        self.problem: str | None = "has not been asked yet"
        self._settings = settings
        self._transport = Transport(settings, _CONNECT_SECONDS)
        self._has_missed_one = False

    def probe(self) -> None:
        """Raises SetupError where the lender must choose."""
        try:
            with gevent.Timeout(_PROBE_SECONDS, BackendError("does not answer")):
                engine = self.engine if not self.problem else None
                engine = engine or connect(self._settings, self._transport)
                info = engine.probe()
            self._offer(engine, info)
        except (BackendError, InvalidRequest, *MALFORMED) as error:
            # A busy engine may miss one.
            if self.problem or self._has_missed_one or isinstance(error, ConnectError):
                self.problem = _in_words(error)
                self.loan = self.loan.model_copy(update={"state": "down"})
            self._has_missed_one = True
        else:
            self.engine, self.problem, self._has_missed_one = engine, None, False

    def unload(self) -> bool:
        """Frees the GPU's memory of the lent models, and returns whether the engine could."""
        with (
            contextlib.suppress(BackendError, InvalidRequest, *MALFORMED),
            give_up_after(_UNLOAD_SECONDS),
        ):
            loaded = self.names if self.loan.loaded is None else self.loan.loaded
            return bool(self.engine and self.engine.unload([self.names[name] for name in loaded]))
        return False

    def _offer(self, engine: LLMBackend, info: EngineInfo) -> None:
        settings = self._settings
        self._check_choice(info)
        served = capabilities_by_name(settings, info, frozenset())
        capabilities = {
            name: offer
            for name, offer in islice(served.items(), MAX_MODELS)
            if settings.model or offer.engine_model not in info.remote  # the lender would pay
        }
        if not capabilities:
            raise BackendError("has no model of its own")
        slots = settings.concurrent_gens or info.slots
        self.names = {name: offer.engine_model for name, offer in capabilities.items()}
        self.loan = Loan(
            instance=self.loan.instance,
            version=VERSION,
            mode=engine.mode,
            models={
                k: LentModel(
                    context=offer.context,
                    lacks=sorted(offer.unsupported & _TOLD_FEATURES),
                    kind=offer.kind or kind_by_name(offer.engine_model),
                )
                for k, offer in capabilities.items()
            },
            slots=min(slots, MAX_SLOTS) if slots else None,
            swaps_models=info.swaps_models,
            loaded=None
            if info.loaded is None
            else [k for k, served in self.names.items() if served in info.loaded],
        )

    def _check_choice(self, info: EngineInfo) -> None:
        """A wrong choice is fatal only at the start, so that a later download ends no loan."""
        model, listed = self._settings.model, ", ".join(info.contexts)
        problem = None
        if self._settings.serve_as and not model and len(info.contexts) > 1:
            problem = f"lists several models, so --serve-as needs --model to name one: {listed}"
        elif info.is_catalogue and not model:
            problem = f"is a hosted API, so --model must name the one to lend: {listed}"
        elif model and info.contexts and info.contexts.keys().isdisjoint(spellings(model)):
            problem = f"has no model {model}, only: {listed}"
        if problem:
            raise BackendError(problem) if self.engine else SetupError(f"The engine {problem}.")


def _in_words(error: Exception) -> str:
    if not isinstance(error, BackendError):
        return "answers oddly"
    return "wants its own key, as --backend-key" if error.status in (401, 403) else str(error)
