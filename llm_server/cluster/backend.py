"""One configured engine: what it offers, and whether this process can reach it."""

import logging
import math
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from llm_server.cluster.capabilities import Capabilities, Trust, capabilities_by_name, spellings
from llm_server.cluster.model_cache import CachedModel
from llm_server.config.schema import BackendSettings
from llm_server.errors import BackendError, InvalidRequest
from llm_server.features import Feature
from llm_server.llm.base import DEFAULT_SLOTS, EngineInfo, LLMBackend
from llm_server.llm.detection import BACKENDS, connect
from llm_server.util.fd_limits import for_questions
from llm_server.wire.failures import ConnectError, read_timeout
from llm_server.wire.transport import Transport

log = logging.getLogger(__name__)

_PROBE_SECONDS = 4
_MAX_NAMED = 12
_FAILURES_IN_A_ROW = 2


class MemoryUse(NamedTuple):
    """A backend's KV memory, in tokens."""

    size: int
    in_use: int  # by running requests, and by sessions between their turns
    sessions: int
    waiting: int  # requests, which may be waiting for other backends too


@dataclass(frozen=True, slots=True)
class BackendStats:
    learned_slots: int | None = None
    is_circuit_open: bool = False
    failures: int = 0  # of requests in a row
    failed_ago: float = 0
    has_hung: bool = False  # and has not answered since
    served: int = 0  # replies for others than its lender, since it was last down
    suspected_at: float = 0  # when a reply of a lent one last looked wrong
    tokens_per_second: float = 0  # of one reply, at its usual load
    prompt_tokens_per_second: float = 0
    seconds_per_request: float = 0
    cache_hit_rate: float | None = None
    models: tuple[str, ...] = ()  # that it was last seen to serve
    current_model: str = ""  # of one that swaps them
    tokenizer_stalled_at: float = 0
    memory: MemoryUse | None = None  # None until it is known


@dataclass(slots=True)
class Changes:
    """What the next heartbeat must tell the cluster about a backend."""

    former_id: str = ""
    has_returned: bool = False  # after being down, so its old failures say nothing
    tokenizer_stalled: bool = False


class Backend:
    def __init__(self, settings: BackendSettings, label: str, connect_timeout: float) -> None:
        self.id = settings.id
        self.label = label  # what the public sees instead of the URL
        self.settings = settings
        self.transport = Transport(settings, connect_timeout)
        self.transport.max_idle = for_questions()
        self.trust: Trust = "own" if settings.overflow_after is None else "paid"
        self.lender = self.lender_member = ""  # the name and the id of the member who lends it
        self.notice: str | None = None  # why it serves nobody although it is up
        self.taken_today = 0  # tokens, by a paid one
        self.engine: LLMBackend | None = None
        self.problem: str | None = "has not been checked yet"
        self.last_failure: tuple[float, str] | None = None  # of a request: when, and how
        self.is_circuit_open = False
        self.drained = False
        self.probed_at = -math.inf  # when the last probe that has ended began
        self.probe_failure: BackendError | None = None  # of that probe
        self.lost_at = -math.inf  # when it went down, after being up
        self.tokenizer_stalled = False
        self.has_refused_to_continue = False  # Then its replies are not paused.
        self.stats = BackendStats()
        self.changes = Changes()
        self.capabilities: dict[str, Capabilities] = {}  # They outlast an outage of the engine.
        self.info = EngineInfo({})
        self._refused: frozenset[Feature] = frozenset()
        self._update_capabilities()

    @property
    def stored_name(self) -> str:
        """A label such as backend-2 moves when the config is reordered, so then its id is kept."""
        return (self.id if "://" in self.id else self.label)[:255]

    @property
    def known_slots(self) -> int | None:
        return self.settings.concurrent_gens or self.info.slots

    @property
    def slots(self) -> int:
        usual = self.engine.default_slots if self.engine else DEFAULT_SLOTS
        return self.known_slots or self.stats.learned_slots or usual

    @property
    def is_proven(self) -> bool:
        return True

    @property
    def fault(self) -> str | None:
        """Why a lent backend is set aside, if it is."""
        return None

    @property
    def models(self) -> list[str]:
        return list(self.capabilities)

    @property
    def swaps_models(self) -> bool:
        told = self.settings.swaps_models
        return self.info.swaps_models if told is None else told

    @property
    def loaded(self) -> list[str] | None:
        """The public names of the loaded models, or None if the engine does not report them."""
        loaded = self.info.loaded
        names = (
            name for name, own in self.capabilities.items() if own.engine_model in (loaded or ())
        )
        return None if loaded is None else list(names)

    @property
    def is_checked(self) -> bool:
        return self.probed_at > -math.inf

    @property
    def is_working(self) -> bool:
        return not (self.problem or self.drained)

    @property
    def budget_left(self) -> float:
        budget = self.settings.overflow_daily_tokens
        return math.inf if budget is None else budget - self.taken_today

    @property
    def is_failing(self) -> bool:
        """A failing backend passes its health checks, but has failed its latest requests."""
        return self.stats.failures >= _FAILURES_IN_A_ROW

    @property
    def state(self) -> str:
        if self.problem:
            return "down"
        if self.drained:
            return "drained"
        return "resting" if self.is_circuit_open else "up"

    def may_have_to_load(self, model: str) -> bool:
        if (loaded := self.loaded) is None:
            return self.swaps_models
        has_moved_on = self.swaps_models and self.stats.current_model != model
        return model not in loaded or has_moved_on

    def remember(self, models: Mapping[str, CachedModel]) -> None:
        """Takes the models that any process last saw this backend serve."""
        context = self.settings.context_size
        seen = {
            k: Capabilities(k, context or cached.context, kind=cached.kind)
            for k, cached in models.items()
        }
        self.capabilities = {
            name: seen.get(name, known) for name, known in self.capabilities.items()
        } or seen

    def adopt(self, stats: BackendStats) -> None:
        if stats.tokenizer_stalled_at > self.stats.tokenizer_stalled_at:
            self.tokenizer_stalled = True
        self.stats, self.is_circuit_open = stats, stats.is_circuit_open
        if not (self.capabilities or self.engine):
            self.remember(dict.fromkeys(stats.models, CachedModel()))

    def probe(self) -> None:
        began = time.monotonic()
        try:
            with read_timeout(_PROBE_SECONDS):
                # After an outage another kind of engine may be listening there.
                engine = self.engine if not self.problem else None
                engine = engine or connect(self.settings, self.transport)
                info = engine.probe()
            self._check_models(info)
        except (BackendError, InvalidRequest) as error:
            failure = error if isinstance(error, BackendError) else _refused_probe(error)
            # A busy engine, or a proxy before it, may miss one. One that limits us is still there.
            is_sure = self.probe_failure or isinstance(error, ConnectError)
            if self.problem or (is_sure and failure.status != 429):
                self._mark_down(failure)
            self.probe_failure = failure.with_traceback(None)
        else:
            self._mark_up(engine, info)
        self.probed_at = began

    def adopt_probe(self, info: EngineInfo) -> None:
        """Takes the result of another process's probe of a hosted API."""
        self.transport.api_root = info.api_root
        self._mark_up(self.engine or BACKENDS["openai"](self.settings, self.transport), info)
        self.probed_at = time.monotonic()

    def note_failure(self, error: BackendError) -> None:
        reason = str(error)  # The engine's own words may quote a prompt.
        if error.status == 404 and (advice := self._advice_on_model()):
            reason += f". {advice}"
            error.detail = f"{error.detail.rstrip('.')}. {advice}"
        log.warning("%s %s.", self._name, error.in_full())
        if isinstance(error, ConnectError):
            self._mark_down(error)
        else:
            self.is_circuit_open = True  # It stays so until Redis reports the shared state.
        self.last_failure = time.time(), reason

    def note_unsupported(self, features: Iterable[Feature]) -> None:
        if len(self.capabilities) > 1 and self.info.unsupported:
            return  # Its models differ, and its probes tell how.
        self._refused |= {*features}
        self._update_capabilities()

    def set_notice(self, notice: str | None) -> None:
        if notice and notice != self.notice:
            log.warning("%s %s.", self._name, notice)
        self.notice = notice

    def note_stalled_tokenizer(self) -> None:
        if not self.tokenizer_stalled:
            log.warning("%s does not answer token counts, so others are asked.", self._name)
            self.tokenizer_stalled = self.changes.tokenizer_stalled = True

    def _check_models(self, info: EngineInfo) -> None:
        settings = self.settings
        if settings.model:
            return
        if not info.contexts:
            raise BackendError("lists no model")
        if settings.serve_as and len(info.contexts) > 1 and not _lists(info, settings.serve_as):
            listed = _some(info.contexts)
            problem = "lists several models, so serve_as needs `model` to name one"
            raise BackendError(problem, listed)

    def _update_capabilities(self) -> None:
        unsupported = self._refused | (self.engine.unsupported if self.engine else frozenset())
        self.capabilities = capabilities_by_name(self.settings, self.info, unsupported)

    def _mark_up(self, engine: LLMBackend, info: EngineInfo) -> None:
        was_down = self.problem is not None
        if was_down and self.engine:  # It was not merely starting.
            self.changes.has_returned, self._refused = True, frozenset()
        self.engine, self.info, self.problem, self.probe_failure = engine, info, None, None
        self._update_capabilities()
        if was_down:
            served = _some(self.models) or "no model"
            about = f"{served} on {engine.mode}, {self.slots} at a time"
            log.info("%s is up: %s.", self._name, about)
            if advice := self._advice_on_model():
                log.warning("%s may refuse every request. %s.", self._name, advice)
        if not self.lender_member:
            count = len(info.contexts)
            advice = f"lists {count} models, and publishes none until `model` names one"
            self.set_notice(None if self.capabilities else advice)

    def _advice_on_model(self) -> str:
        model, listed = self.settings.model, self.info.contexts
        if not model or not listed or _lists(self.info, model):
            return ""
        return (
            f"It does not list the model {model}, only {_some(listed)}. "
            f"To publish one of those as {model}, use serve_as in place of model"
        )

    def _mark_down(self, error: BackendError) -> None:
        if not self.problem:
            self.lost_at = time.monotonic()
        if self.problem != str(error):
            log.warning("Waiting for %s, which %s.", self._name, error.in_full())
        self.problem = str(error)

    @property
    def _name(self) -> str:
        return f"{self.label} at {self.settings.address}"


def _lists(info: EngineInfo, model: str) -> bool:
    return any(name in info.contexts for name in spellings(model))


def _some(models: Collection[str]) -> str:
    return ", ".join(islice(models, _MAX_NAMED)) + (", ..." if len(models) > _MAX_NAMED else "")


def _refused_probe(error: InvalidRequest) -> BackendError:
    return BackendError("refused the health check", str(error))
