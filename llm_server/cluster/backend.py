"""One configured engine and what is known about its health."""

import contextlib
import logging
import time
from collections.abc import Iterator

import gevent

from llm_server.config.schema import BackendSettings
from llm_server.errors import MALFORMED, BackendError, InvalidRequest
from llm_server.llm.base import DEFAULT_SLOTS, EngineInfo, LLMBackend
from llm_server.llm.detection import connect
from llm_server.wire.failures import Unreachable
from llm_server.wire.transport import Transport

log = logging.getLogger(__name__)

_PROBE_SECONDS = 4
_LONGEST_REST_SECONDS = 30


class NoAnswer(BackendError):
    pass


@contextlib.contextmanager
def answered_within(seconds: float) -> Iterator[None]:
    """Turns an engine's slowness, or an answer of the wrong shape, into a BackendError."""
    try:
        with gevent.Timeout(seconds, _Overdue):
            yield
    except _Overdue:
        raise NoAnswer(f"did not answer within {seconds:g} s") from None
    except MALFORMED:
        raise BackendError("sent an answer of the wrong shape") from None


class _Overdue(BaseException):
    """Not an Exception, so that no library on the way takes it for its own."""


class Backend:
    def __init__(self, settings: BackendSettings, label: str, connect_timeout: float) -> None:
        self.id = settings.id
        self.label = label  # what the public sees instead of the URL
        self.settings = settings
        self.transport = Transport(settings, connect_timeout)
        self.engine: LLMBackend | None = None
        self.problem: str | None = "has not been checked yet"
        self.last_error: str | None = None
        self.resting = False
        self.drained = False
        self.tokens_per_second = 0.0  # of one reply, as this process has lately seen it
        self._info = EngineInfo({})
        self._failures = 0
        self._rest_until = 0.0
        self._missed_probe = False

    @property
    def slots(self) -> int:
        usual = self.engine.default_slots if self.engine else DEFAULT_SLOTS
        return self.settings.concurrent_gens or self._info.slots or usual

    @property
    def models(self) -> list[str]:
        """Remembered while the engine is down, so that its models stay known."""
        return [self.settings.model] if self.settings.model else list(self._info.contexts)

    @property
    def state(self) -> str:
        if self.problem:
            return "down"
        if self.drained:
            return "drained"
        return "resting" if self.resting else "up"

    def context_size(self, model: str) -> int | None:
        return self.settings.context_size or self._info.contexts.get(model)

    def probe(self) -> None:
        try:
            with answered_within(_PROBE_SECONDS):
                # After an outage another kind of engine may be listening there.
                engine = self.engine if not self.problem else None
                engine = engine or connect(self.settings, self.transport)
                info = engine.probe()
            if not info.contexts and not self.settings.model:
                raise BackendError("lists no model")
        except NoAnswer as error:
            if self._missed_probe or self.problem:  # a busy engine may miss one
                self._mark_down(error)
            self._missed_probe = True
        except (BackendError, InvalidRequest) as error:
            self._mark_down(error if isinstance(error, BackendError) else _refused_probe(error))
        else:
            self._mark_up(engine, info)

    def note_failure(self, error: BackendError) -> None:
        """Rest, for longer each time: an engine can pass its health check and still fail."""
        log.warning("%s %s.", self._name, error.in_full())
        if isinstance(error, Unreachable):
            self._mark_down(error)
        elif not self.resting:
            self._failures += 1
            self._rest_until = time.monotonic() + min(2**self._failures, _LONGEST_REST_SECONDS)
            self.resting = True
        self.last_error = error.in_full()

    def note_success(self, tokens: int, seconds: float) -> None:
        self._failures = 0
        speed = tokens / max(seconds, 1e-3)
        self.tokens_per_second = 0.8 * (self.tokens_per_second or speed) + 0.2 * speed

    def pardon(self) -> None:
        """The request failed elsewhere too, so it was to blame."""
        self._failures = 0
        self.resting = False

    def _mark_up(self, engine: LLMBackend, info: EngineInfo) -> None:
        was_down = self.problem is not None
        if self.engine is None:  # it was only starting
            self.last_error = None
        self.engine, self._info, self.problem, self._missed_probe = engine, info, None, False
        self.resting = self.resting and time.monotonic() < self._rest_until
        if was_down:
            served = ", ".join(self.models)
            log.info(
                "%s is up: %s on %s, %d at a time.", self._name, served, engine.mode, self.slots
            )

    def _mark_down(self, error: BackendError) -> None:
        if self.problem != str(error):
            log.warning("Waiting for %s, which %s.", self._name, error.in_full())
        self.problem, self.last_error = str(error), error.in_full()

    @property
    def _name(self) -> str:
        return f"{self.label} at {self.settings.address}"


def _refused_probe(error: InvalidRequest) -> BackendError:
    return BackendError("refused the health check", str(error))
