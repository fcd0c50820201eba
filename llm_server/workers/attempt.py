"""One call to one backend on behalf of a request, and the ways in which it can end."""

import time
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass

from llm_server.cluster.backend import Backend
from llm_server.cluster.model import Model
from llm_server.config.schema import Settings
from llm_server.errors import BackendError, InvalidRequest
from llm_server.events import Finished, Usage
from llm_server.queue.ticket import AttemptStats, PauseCost
from llm_server.workers.cancel_scope import CancelScope, Preemption
from llm_server.workers.prompt_slices import PromptSlices
from llm_server.workers.screening import Screen

_LOADING_SECONDS = 600
_SPEED_SECONDS = 2
_READING_MARGIN = 4  # An engine may have to read other prompts first.
_SLOWEST_READING = 50  # Tokens a second. It stands in until the engine's speed has been measured.


@dataclass(frozen=True, slots=True)
class Completed:
    """The engine has done all that was asked."""


@dataclass(frozen=True, slots=True)
class OutOfContext:
    """The reply has reached this backend's limit before the length that the client allowed."""


@dataclass(frozen=True, slots=True)
class Preempted:
    """The queue has taken the slot back for another request."""


@dataclass(frozen=True, slots=True)
class Rejected:
    reason: InvalidRequest
    workaround: str | None = None  # the name of another form that this engine may take
    is_midway: bool = False  # whether this attempt had already written a token
    refuses_to_continue: bool = False  # whether it refused to go on from an earlier attempt


@dataclass(frozen=True, slots=True)
class BackendFailed:
    error: BackendError


Setback = OutOfContext | Preempted | Rejected | BackendFailed
AttemptResult = Completed | Setback


class Attempt(ABC):
    def __init__(self, backend: Backend, model: Model, prompt_tokens: int) -> None:
        assert backend.engine, "a usable backend has been probed"
        self.backend = backend
        self.engine = backend.engine
        self.capabilities = model.capabilities_of(backend)
        self.prompt_tokens = prompt_tokens  # an estimate
        self.counted_prompt_tokens = 0  # the engine's own count, once it has given one
        self.began = time.monotonic()
        self.first_token: float | None = None
        self.ended: float | None = None
        self.status: int | None = None  # of the engine's HTTP response
        self.result: AttemptResult | None = None  # It stays None if the request is cancelled.
        self.slices: PromptSlices | None = None  # It is set if the prompt is to be read in slices.
        self.screen: Screen | None = None  # It is set on the GPU that another member lends.
        self.tokens_before = 0  # of the reply, which earlier attempts have left
        self._marks: deque[tuple[float, int]] = deque(maxlen=2)  # of the time and the tokens
        self._loading_seconds = _LOADING_SECONDS * backend.may_have_to_load(model.pool)

    @property
    def tokens(self) -> int:
        return 0

    @property
    def seconds(self) -> float:
        return (self.ended or time.monotonic()) - self.began

    @property
    def is_suspect(self) -> bool:
        return bool(self.screen and self.screen.fault)

    @property
    def has_loaded_model(self) -> bool:
        """Whether the engine probably had to load the model first."""
        return self._loading_seconds > 0

    def recent_speed(self) -> float | None:
        """Returns the tokens a second since shortly before the last time that this was asked."""
        if not self.first_token or self.ended:
            return None
        now, marks = time.monotonic(), self._marks
        if not marks:
            marks.append((self.first_token, 1))
        if now - marks[-1][0] > _SPEED_SECONDS:
            marks.append((now, self.tokens))
        since, tokens = marks[0]
        return max(self.tokens - tokens, 0) / (now - since) if now - since > 0.5 else None

    def pause_cost(self) -> PauseCost:
        return "refused"

    def can_pause(self) -> bool:
        return self.pause_cost() != "refused"

    def run(self, settings: Settings, scope: CancelScope) -> AttemptResult:
        """Raises only what must end the request, such as its cancellation."""
        speed = self.backend.stats.prompt_tokens_per_second / _READING_MARGIN or _SLOWEST_READING
        timeout = settings.first_token_timeout + self._loading_seconds + self.prompt_tokens // speed
        try:
            self.result = self._call_engine(timeout, settings, scope)
        except Preemption:
            self.result = Preempted()
        except InvalidRequest as reason:
            self.status, self.result = 400, self._rejected(reason.with_traceback(None))
        except BackendError as error:
            self.status, self.result = error.status, BackendFailed(error.with_traceback(None))
        finally:
            self.ended = time.monotonic()
        return self.result

    @abstractmethod
    def _call_engine(self, timeout: float, settings: Settings, scope: CancelScope) -> AttemptResult:
        """`timeout` is the seconds that the engine may take to begin."""

    def _rejected(self, reason: InvalidRequest) -> Rejected:
        return Rejected(reason)

    def stats(self, result: Finished) -> AttemptStats | None:
        """Returns what the attempt shows of its backend's speed, also if the client has left."""
        was_abandoned = self.first_token and not self.result
        if not self.is_suspect and (
            isinstance(self.result, Completed | OutOfContext) or was_abandoned
        ):
            first_token = self.first_token - self.began if self.first_token else self.seconds
            prompt, cached = self.prompt_and_cached(result.usage)
            calls = any(choice.reason == "tool_calls" for choice in result.choices)
            rested = self.slices.rested if self.slices else 0
            times = first_token - rested, self.seconds - rested
            return AttemptStats(*times, self.tokens, prompt, cached, calls)
        return None

    def prompt_and_cached(self, usage: Usage) -> tuple[int, int]:
        """The cached tokens are -1 if the engine does not tell."""
        return self.counted_prompt_tokens, 0
