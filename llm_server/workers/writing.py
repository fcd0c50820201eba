"""An attempt at a reply."""

import time
from contextlib import closing
from dataclasses import replace

from llm_server.cluster.backend import Backend, NoAnswer
from llm_server.cluster.offers import Offer
from llm_server.config.schema import Settings
from llm_server.errors import (
    BackendError,
    Cancelled,
    ContextTooLong,
    GenerationFailed,
    InvalidRequest,
    blaming_the_engine,
)
from llm_server.features import Unsupported
from llm_server.generation import Delta, Generation
from llm_server.llm.base import Deltas
from llm_server.llm.echo import echoing
from llm_server.text.fitting import DEFAULT_REPLY_TOKENS, shortened
from llm_server.text.prompts import flattened
from llm_server.text.reply import Reply
from llm_server.wire.failures import NoChatTemplate, ReplyTooLong
from llm_server.wire.pacing import RARE_SECONDS, Pace
from llm_server.workers.attempt import Attempt, CanMove
from llm_server.workers.interruptions import Interruptible
from llm_server.workers.mailbox import Mailbox

_LONG_REPLY_TOKENS = 64
_USAGE_SECONDS = 1  # for the report that follows a reply's end


class Writing(Attempt):
    """Adds to the reply, and streams that to the mailbox if it is given one."""

    def __init__(
        self,
        backend: Backend,
        offer: Offer,
        prompt_tokens: int,
        reply: Reply,
        mailbox: Mailbox | None,
        is_polled: bool = False,
    ) -> None:
        super().__init__(backend, offer, prompt_tokens + reply.tokens)
        self._reply = reply
        self._mailbox = mailbox
        self._is_watched = bool(mailbox) or is_polled
        self._earlier_tokens = reply.tokens
        self._has_outgrown = False  # this backend's context

    @property
    def tokens(self) -> int:
        return self._reply.tokens - self._earlier_tokens

    def can_pause(self) -> bool:
        reply, engine = self._reply, self.backend.engine
        if self.ended or reply.is_concluded or reply.tokens >= reply.generation.max_tokens:
            return False
        can_go_on = reply.can_continue and engine and engine.can_continue(reply.generation)
        return reply.first_token is None or bool(can_go_on)

    def work(self, settings: Settings, waits: Interruptible, can_move: CanMove) -> bool:
        reply = self._reply
        while True:
            try:
                self._stream(settings, waits, can_move)
                return reply.is_concluded
            except InvalidRequest as refused:
                self.status = 400
                try:
                    if not self.first_token and can_move(self.backend, refused):
                        return False
                    reply.generation = self._second_try(refused)
                except Unsupported as lacking:
                    if lacking is refused or not can_move(self.backend, lacking):
                        raise
                    return False
            except BackendError:
                if reply.is_complete or reply.end_at_length():  # it had nothing left to say
                    return True
                raise

    def _stream(self, settings: Settings, waits: Interruptible, can_move: CanMove) -> None:
        reply, engine, mailbox = self._reply, self.engine, self._mailbox
        wanted = reply.next_leg(self.offer.context)
        generation = self._for_engine(wanted)
        if lacking := generation.features() & self.offer.lacks:  # learned since it was queued
            raise Unsupported(lacking)
        engine_stops = bool(generation.stop) and engine.stops_itself(generation)
        reply.expect_stops(from_engine=engine_stops)
        patience, silence = self.patience(settings, wanted.model), settings.silence_timeout
        if "tools" in generation.options:  # engines say nothing while they gather a call
            silence = max(silence, settings.first_token_timeout)
        is_unseen = generation.uses_beams and "beams" not in self.offer.lacks
        stream = (
            echoing(engine, generation)
            if "echo" in generation.options
            else engine.generate(generation)
        )
        pace = self._pace_of(generation, bool(wanted.stop) and not engine_stops, silence)
        try:
            with waits, pace, closing(_blamed(stream)) as deltas:
                waits.deadline = time.monotonic() + patience
                for delta in deltas:
                    self.status = 200
                    if (
                        delta.finish_reason == "length"
                        and generation.max_tokens < wanted.max_tokens
                    ):
                        self._go_on_elsewhere(delta, can_move)
                    if reply.add(delta):
                        now = time.monotonic()
                        waits.deadline = now + silence
                        self.first_token = self.first_token or now
                        pace.is_flowing = True
                    if delta.finish_reason and reply.is_complete:  # it may never close the stream
                        pace.is_flowing, self.lateness = False, pace.lateness
                        silence = min(silence, _USAGE_SECONDS)
                        waits.deadline = time.monotonic() + silence
                    if mailbox and reply.news:
                        mailbox.put(reply.news)
                    if reply.overrun:
                        break
        except TimeoutError:
            waited = f"{silence if self.first_token else patience:g} s"
            if is_unseen and not self.first_token:  # another engine would take as long
                reply.assume_written()
                raise GenerationFailed(f"The beam search did not end within {waited}.") from None
            raise NoAnswer(f"sent no token for {waited}") from None
        except Cancelled:
            if is_unseen and not self.first_token:
                reply.assume_written()
            raise
        if not (reply.is_concluded or self._has_outgrown):
            raise BackendError("ended its answer before the reply was finished")

    def _pace_of(self, generation: Generation, we_stop: bool, silence: float) -> Pace:
        is_long = generation.max_tokens >= _LONG_REPLY_TOKENS and silence > 2 * RARE_SECONDS
        # An extension's engine may count on a Delta for each chunk.
        is_ours = type(self.engine).__module__.startswith("llm_server.")
        may_join = is_ours and generation.choices == 1 and not we_stop
        return Pace(
            is_watched=self._is_watched,
            needs_only_end=is_long and not (self._is_watched or we_stop),
            most_joined=generation.max_tokens if may_join else 0,
        )

    def _go_on_elsewhere(self, last: Delta, can_move: CanMove) -> None:
        """The length at which it ended was this context's, and not the client's."""
        is_plain = self._reply.first_token and self._reply.can_continue and not last.extra
        if is_plain and not self._reply.is_concluded and can_move(self.backend, ContextTooLong("")):
            last.finish_reason, self._has_outgrown = None, True

    def _for_engine(self, generation: Generation) -> Generation:
        """Under the engine's name for the model, and no longer than this context has room for."""
        name, context = self.offer.engine_model, self.offer.context
        room = context and context - (0 if generation.batch else self.prompt_tokens)
        length = min(generation.max_tokens, room) if room and room > 0 else generation.max_tokens
        length = min(length, self.most_tokens or length)
        # To know which stop string matched, we must be the ones to find it.
        stop = () if generation.names_stop and not self.engine.names_stop else generation.stop
        if (name, length, stop) == (generation.model, generation.max_tokens, generation.stop):
            return generation
        return replace(generation, model=name, max_tokens=length, stop=stop)

    def _second_try(self, refused: InvalidRequest) -> Generation:
        """The request in a form that the engine may take; or else its refusal is raised."""
        generation = self._reply.generation
        is_chat = generation.messages is not None
        if isinstance(refused, NoChatTemplate) and is_chat and not self.first_token:
            return flattened(generation)
        if self._reply.first_token is not None:
            raise GenerationFailed(f"The reply was cut off. {refused}", retry_after=1)
        # Where the context is unknown, the room that we left for the reply may be what is too much.
        may_be_reply = isinstance(refused, ReplyTooLong) or (
            isinstance(refused, ContextTooLong) and not self.offer.context
        )
        if may_be_reply and generation.max_tokens > DEFAULT_REPLY_TOKENS:
            return replace(
                generation, max_tokens=max(generation.max_tokens // 2, DEFAULT_REPLY_TOKENS)
            )
        trimmable = isinstance(refused, ContextTooLong) and generation.trim
        if trimmable and (shorter := shortened(generation)):
            return shorter
        raise refused


def _blamed(deltas: Deltas) -> Deltas:
    with blaming_the_engine():
        yield from deltas
