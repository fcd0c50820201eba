"""An attempt at a reply, or at the rest of one."""

import time
from contextlib import closing
from functools import partial

from llm_server.cluster.backend import Backend
from llm_server.cluster.model import Model
from llm_server.config.schema import Settings
from llm_server.errors import (
    BackendError,
    Cancelled,
    GenerationFailed,
    InvalidRequest,
    blaming_the_engine,
)
from llm_server.events import Usage
from llm_server.features import Unsupported
from llm_server.llm.base import Deltas
from llm_server.llm.echo import echoing
from llm_server.text.reply import Reply
from llm_server.wire.failures import ReadTimeout
from llm_server.workers.attempt import Attempt, AttemptResult, Completed, OutOfContext, Rejected
from llm_server.workers.cancel_scope import CancelScope
from llm_server.workers.mailbox import Mailbox

_USAGE_SECONDS = 1  # for the usage report that follows a reply's end


class GenerationAttempt(Attempt):
    """Adds to the reply, and streams what it adds to the mailbox if it is given one."""

    def __init__(
        self,
        backend: Backend,
        model: Model,
        prompt_tokens: int,
        reply: Reply,
        mailbox: Mailbox | None,
    ) -> None:
        super().__init__(backend, model, prompt_tokens)
        self._tokens_left = reply.begin_attempt(self.capabilities.context)
        self._reply, self._earlier_tokens = reply, reply.tokens
        self._mailbox = mailbox
        self.prompt_tokens += self._earlier_tokens
        resumed = self.engine.resume(reply.generation, reply.written())
        assert resumed, "only a backend that can go on with the reply is chosen"
        self.request = request = resumed.copy()
        request.model, request.max_tokens = self.capabilities.engine_model, self._tokens_left
        room = (self.capabilities.context or 0) - (0 if request.batch else self.prompt_tokens)
        if room > 0:
            request.max_tokens = min(request.max_tokens, room)

    @property
    def tokens(self) -> int:
        return self._reply.tokens - self._earlier_tokens

    def can_pause(self) -> bool:
        reply = self._reply
        if self.ended or reply.is_concluded or reply.is_spent:
            return False
        return self.engine.resume(reply.generation, reply.written()) is not None

    def _call_engine(self, timeout: float, settings: Settings, scope: CancelScope) -> AttemptResult:
        reply, request, silence = self._reply, self.request, settings.silence_timeout
        if missing := request.features() & self.capabilities.unsupported:  # learned meanwhile
            raise Unsupported(missing)
        if request.options.offered_tools:  # Engines say nothing while they gather a call.
            silence = max(silence, settings.first_token_timeout)
        try:
            self._stream(timeout, silence, scope)
        except BackendError:
            if not (reply.is_complete or reply.is_spent):
                raise
            reply.end_at_length()  # The engine failed when it had nothing left to say.
            return Completed()
        if reply.prompt_tokens:
            self.counted_prompt_tokens = reply.prompt_tokens + self._earlier_tokens
        is_cut_short = request.max_tokens < self._tokens_left and reply.has_ended_at_length
        return OutOfContext() if is_cut_short else Completed()

    def _stream(self, timeout: float, silence: float, scope: CancelScope) -> None:
        reply, request, mailbox = self._reply, self.request, self._mailbox
        reply.engine_stops = bool(request.stop) and self.engine.stops_itself(request)
        # A beam search shows nothing until its end, so one that is given up is charged in full.
        is_beam_search = request.uses_beams and "beams" not in self.capabilities.unsupported
        try:
            with scope, closing(self._deltas()) as deltas:
                scope.deadline = time.monotonic() + timeout
                for delta in deltas:
                    self.status = 200
                    if reply.add(delta):
                        scope.deadline = time.monotonic() + silence
                        if not self.first_token:
                            self.first_token = time.monotonic()
                            self.engine.remember_workarounds(request)
                    if delta.finish_reason and reply.is_complete:  # It may never close the stream.
                        silence = min(silence, _USAGE_SECONDS)
                        scope.deadline = time.monotonic() + silence
                    if mailbox and reply.news:
                        mailbox.put(reply.news)
                    if reply.overrun:
                        break
        except TimeoutError:
            waited = f"{silence if self.first_token else timeout:g} s"
            if is_beam_search and not self.first_token:  # Another engine would take as long.
                reply.assume_written()
                raise GenerationFailed(f"The beam search did not end within {waited}.") from None
            raise ReadTimeout(f"sent no token for {waited}") from None
        except Cancelled:
            if is_beam_search and not self.first_token:
                reply.assume_written()
            raise
        if not reply.is_concluded:
            raise BackendError("ended its answer before the reply was finished")

    def _deltas(self) -> Deltas:
        engine, request = self.engine, self.request
        with blaming_the_engine():
            generate = partial(echoing, engine) if request.options.echo else engine.generate
            yield from generate(request)

    def _rejected(self, reason: InvalidRequest) -> Rejected:
        workaround = self.engine.workaround_for(self.request, reason)
        return Rejected(reason, workaround, is_midway=self.first_token is not None)

    def _prompt_and_cached(self, usage: Usage) -> tuple[int, int]:
        cached = usage.cached if "prompt_tokens_details" in usage.details else -1
        return usage.input + self._earlier_tokens, cached
