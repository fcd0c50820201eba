"""One leg of a request, on one backend."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from llm_server.cluster.backend import Backend
from llm_server.cluster.offers import Offer
from llm_server.config.schema import Settings
from llm_server.errors import BackendError, InvalidRequest
from llm_server.llm.base import LLMBackend
from llm_server.workers.interruptions import Interruptible, Paused

_LOADING_SECONDS = 600

# Whether another backend has what this one has turned out to lack.
CanMove = Callable[[Backend, InvalidRequest], bool]


class Attempt(ABC):
    """It ends whole, paused, failed, or at a limit of its backend that another does not have."""

    def __init__(self, backend: Backend, offer: Offer, prompt_tokens: int) -> None:
        self.backend = backend
        self.offer = offer
        self.prompt_tokens = prompt_tokens
        self.most_tokens: int | None = None  # where a budget allows fewer than were asked for
        self.began = time.monotonic()
        self.first_token: float | None = None
        self.ended: float | None = None
        self.lateness = 0.0  # with which its end was probably seen
        self.status: int | None = None  # of the engine's answer
        self.failure: BackendError | None = None
        self.is_whole = False
        self.is_paused = False

    @property
    def engine(self) -> LLMBackend:
        assert self.backend.engine, "a usable backend has been probed"
        return self.backend.engine

    @property
    def tokens(self) -> int:
        """That it has written."""
        return 0

    @property
    def seconds(self) -> float:
        return (self.ended or time.monotonic()) - self.began

    def can_pause(self) -> bool:
        return False

    def run(self, settings: Settings, waits: Interruptible, can_move: CanMove) -> None:
        """What should end the request is raised."""
        try:
            self.is_whole = self.work(settings, waits, can_move)
        except Paused:
            self.is_paused = True
        except BackendError as failure:
            self.failure, self.status = failure.with_traceback(None), failure.status
        finally:
            self.ended = time.monotonic()

    @abstractmethod
    def work(self, settings: Settings, waits: Interruptible, can_move: CanMove) -> bool:
        """Returns whether all is done; if not, another backend is to do the rest."""

    def patience(self, settings: Settings, model: str) -> float:
        """The seconds that the engine may take to begin."""
        return settings.first_token_timeout + _LOADING_SECONDS * self.backend.may_have_to_load(
            model
        )
