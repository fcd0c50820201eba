"""One leg of a reply, on one backend."""

import time
from contextlib import closing

from llm_server.cluster.backend import Backend
from llm_server.config.schema import Settings
from llm_server.errors import (
    MALFORMED,
    BackendError,
    ContextTooLong,
    GenerationFailed,
    InvalidRequest,
)
from llm_server.generation import Generation
from llm_server.text.fitting import shortened
from llm_server.text.prompts import flattened
from llm_server.text.reply import Reply
from llm_server.wire.failures import NoChatTemplate
from llm_server.workers.interruptions import Interruptible
from llm_server.workers.mailbox import Mailbox


class Attempt:
    def __init__(self, backend: Backend, reply: Reply, settings: Settings) -> None:
        self.backend = backend
        self.began = time.monotonic()
        self.status: int | None = None  # of the engine's answer
        self.failure: BackendError | None = None
        self._reply = reply
        self._settings = settings
        self._earlier_tokens = reply.tokens

    @property
    def tokens(self) -> int:
        return self._reply.tokens - self._earlier_tokens

    def run(self, interruptible: Interruptible, mailbox: Mailbox | None) -> None:
        """Add to the reply, and stream that to `mailbox`. The backend's own failure is kept in
        `failure`; whatever should end the request is raised."""
        reply = self._reply
        while True:
            try:
                return self._stream(interruptible, mailbox)
            except InvalidRequest as refused:
                self.status = 400
                reply.generation = _second_try(reply, refused)
            except BackendError as failure:
                if not (reply.is_complete or reply.end_at_length()):  # with nothing left to say
                    self.failure, self.status = failure.with_traceback(None), failure.status
                return None

    def _stream(self, interruptible: Interruptible, mailbox: Mailbox | None) -> None:
        reply, engine = self._reply, self.backend.engine
        assert engine, "a usable backend has been probed"
        generation = reply.next_leg()
        reply.expect_stops(from_engine=engine.enforces(generation.stop))
        patience, silence = self._settings.first_token_timeout, self._settings.silence_timeout
        try:
            with interruptible, closing(engine.generate(generation)) as deltas:
                interruptible.deadline = time.monotonic() + patience
                for delta in deltas:
                    self.status = 200
                    if reply.add(delta):
                        patience = silence
                        interruptible.deadline = time.monotonic() + silence
                    if mailbox and reply.news:
                        mailbox.put(reply.news)
                    if reply.overrun:
                        break
        except TimeoutError:
            raise BackendError(f"sent no token for {patience:g} s") from None
        except MALFORMED as problem:
            detail = type(problem).__name__  # its message could quote users' text
            raise BackendError("sent an event of the wrong shape", detail) from None
        if not reply.is_concluded:
            raise BackendError("ended its answer before the reply was finished")


def _second_try(reply: Reply, refused: InvalidRequest) -> Generation:
    """The request in a form that the engine may take; or else its refusal is raised."""
    generation = reply.generation
    if reply.first_token is not None:
        raise GenerationFailed(f"The reply was cut off. {refused}", retry_after=1)
    if isinstance(refused, NoChatTemplate) and generation.messages is not None:
        return flattened(generation)
    trimmable = isinstance(refused, ContextTooLong) and generation.trim
    if trimmable and (shorter := shortened(generation)):
        return shorter
    raise refused
