"""An attempt at a reply, or at the rest of one."""

import time
from contextlib import closing

from llm_server.cluster.backend import Backend
from llm_server.cluster.model import Model
from llm_server.config.schema import Settings
from llm_server.errors import (
    BackendError,
    Cancelled,
    ContextTooLong,
    GenerationFailed,
    InvalidRequest,
    blaming_the_engine,
)
from llm_server.events import Usage
from llm_server.features import Unsupported
from llm_server.generation import Generation
from llm_server.llm.base import Deltas
from llm_server.llm.chunks import with_think_tags_parsed
from llm_server.llm.echo import echoing
from llm_server.messages import content_text
from llm_server.queue.ticket import PauseCost
from llm_server.text.reply import Reply
from llm_server.wire.failures import NoChatTemplate, ReadTimeout
from llm_server.workers.attempt import Attempt, AttemptResult, Completed, OutOfContext, Rejected
from llm_server.workers.cancel_scope import CancelScope
from llm_server.workers.mailbox import Mailbox
from llm_server.workers.screening import FailedCheck

_USAGE_SECONDS = 1  # for the usage report that follows a reply's end
_OF_ANY_FORM = (ContextTooLong, NoChatTemplate)  # These refusals say nothing against continuing.


class GenerationAttempt(Attempt):
    """Adds to the reply, and streams what it adds to the mailbox if it is given one."""

    def __init__(
        self,
        backend: Backend,
        model: Model,
        prompt_tokens: int,
        reply: Reply,
        mailbox: Mailbox | None,
        resumed: Generation | None,
    ) -> None:
        """`resumed` is the request that goes on from the reply so far. None starts it over."""
        super().__init__(backend, model, prompt_tokens)
        self._tokens_left = reply.begin_attempt(self.capabilities.context, starts_over=not resumed)
        self.is_continuation = resumed is not None and resumed is not reply.generation
        self._reply, self._resent_tokens = reply, reply.tokens * self.is_continuation
        self._mailbox, self.tokens_before = mailbox, reply.tokens
        self._tokens: int | None = None  # They are kept once the attempt has ended.
        self.prompt_tokens += self._resent_tokens
        self.request = request = (resumed or reply.generation).copy()
        request.model, request.max_tokens = self.capabilities.engine_model, self._tokens_left
        room = (self.capabilities.context or 0) - (0 if request.batch else self.prompt_tokens)
        if room > 0:
            request.max_tokens = min(request.max_tokens, room)

    @property
    def tokens(self) -> int:
        return self._reply.attempt_tokens if self._tokens is None else self._tokens

    def run(self, settings: Settings, scope: CancelScope) -> AttemptResult:
        try:
            return super().run(settings, scope)
        finally:
            self._tokens = self._reply.attempt_tokens

    def pause_cost(self) -> PauseCost:
        reply = self._reply
        if self.ended or reply.has_no_open_choice or reply.is_at_max_tokens:
            return "refused"
        parts = reply.written()
        is_resumable = self.engine.resume(reply.generation, parts) is not None
        is_resumable &= not (parts and self.backend.has_refused_to_continue)
        if is_resumable and not reply.held_tokens and (parts or not self.first_token):
            return "nothing"
        # Reasoning that was shown stays charged, and must leave room to think again and to answer.
        has_room = not reply.is_watched or 3 * reply.tokens <= reply.generation.max_tokens
        may_redo = (is_resumable or (reply.can_start_over and has_room)) and not reply.has_lost_work
        return "work" if may_redo else "refused"

    def _call_engine(self, timeout: float, settings: Settings, scope: CancelScope) -> AttemptResult:
        reply, request, silence_timeout = self._reply, self.request, settings.silence_timeout
        if missing := request.features() & self.capabilities.unsupported:  # learned meanwhile
            raise Unsupported(missing)
        if request.options.offered_tools:  # Engines say nothing while they gather a call.
            silence_timeout = max(silence_timeout, settings.first_token_timeout)
        if self.slices:
            self.slices.read(self.engine, request, self.prompt_tokens, timeout, scope)
        try:
            self._stream(timeout, silence_timeout, scope)
        except BackendError:
            if not (reply.has_ended or reply.is_at_max_tokens):
                raise
            reply.end_at_length()  # The engine failed when it had nothing left to say.
            return Completed()
        if reply.prompt_tokens:
            self.counted_prompt_tokens = reply.prompt_tokens + self._resent_tokens
        is_cut_short = request.max_tokens < self._tokens_left and reply.has_ended_at_length
        return OutOfContext() if is_cut_short else Completed()

    def _stream(self, timeout: float, silence_timeout: float, scope: CancelScope) -> None:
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
                        scope.deadline = time.monotonic() + silence_timeout
                        if not self.first_token:
                            self.first_token = time.monotonic()
                            self.engine.remember_workarounds(request)
                    if delta.finish_reason and reply.has_ended:  # It may never close the stream.
                        silence_timeout = min(silence_timeout, _USAGE_SECONDS)
                        scope.deadline = time.monotonic() + silence_timeout
                    if mailbox and reply.new_pieces:
                        mailbox.put(reply.new_pieces)
                    if reply.must_disconnect:
                        break
        except TimeoutError:
            if self.screen and self.screen.fault:
                raise FailedCheck(self.screen.fault) from None
            waited = f"{silence_timeout if self.first_token else timeout:g} s"
            if is_beam_search and not self.first_token:  # Another engine would take as long.
                reply.assume_written()
                raise GenerationFailed(f"The beam search did not end within {waited}.") from None
            raise ReadTimeout(f"sent no token for {waited}") from None
        except Cancelled:
            if is_beam_search and not self.first_token:
                reply.assume_written()
            raise
        if not reply.has_no_open_choice:
            raise BackendError("ended its answer before the reply was finished")

    def _deltas(self) -> Deltas:
        engine, request = self.engine, self.request
        deltas = echoing(engine, request) if request.options.echo else engine.generate(request)
        messages = request.messages
        if messages and not (request.options.prefill and content_text(messages[-1])):
            deltas = with_think_tags_parsed(deltas, request.choices)
        with blaming_the_engine(), closing(deltas):
            yield from self.screen.passed(deltas) if self.screen else deltas

    def _rejected(self, reason: InvalidRequest) -> Rejected:
        workaround = self.engine.workaround_for(self.request, reason)
        is_about_continuing = self.is_continuation and not isinstance(reason, _OF_ANY_FORM)
        return Rejected(reason, workaround, self.first_token is not None, is_about_continuing)

    def prompt_and_cached(self, usage: Usage) -> tuple[int, int]:
        cached = usage.cached if "prompt_tokens_details" in usage.details else -1
        if self.slices:  # What the slices read was not cached before.
            read = self.slices.tokens_read
            cached = -1 if read is None or cached < 0 else max(cached - read, 0)
        return usage.input + self._resent_tokens, cached
