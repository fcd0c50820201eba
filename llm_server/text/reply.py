"""A reply as it grows: cut at its stop strings, counted, and kept whole for the log."""

import time
from dataclasses import dataclass
from typing import get_args

import orjson

from llm_server.errors import BackendError
from llm_server.events import Choice, Finished, Part, Piece, Reason, Text, ToolCall, Usage
from llm_server.generation import UNSTATED, Delta, Generation, Json
from llm_server.text.assembler import Assembler
from llm_server.text.charges import prompt_charge, reply_charge, written_in
from llm_server.text.fitting import estimate_tokens
from llm_server.text.stop_strings import StopFilter

_REASONS: dict[str | None, Reason] = {
    **{reason: reason for reason in get_args(Reason)},
    "max_tokens": "length",
    "model_length": "length",
    "function_call": "tool_calls",
}
_FAILURE_REASONS = ("abort", "error", "server_interrupted")
_DETAILS = ("prompt_tokens_details", "completion_tokens_details")
# Far more than any true reply needs, but a bound on what a broken engine can make us hold.
_CHARACTERS_PER_TOKEN = 512
_CHARACTERS_PER_DELTA = 64
_LOGPROBS_DISCOUNT = 8  # twenty alternatives take that much more room than the token
_SPARE_CHARACTERS = 1 << 22


@dataclass(slots=True)
class _Draft:
    stops: StopFilter | None
    parts: Assembler
    finish_reason: str | None = None
    stop_string: str | None = None
    # These count only the current attempt:
    chunks: int = 0
    reported: int = 0  # vLLM counts each choice alone until its last report

    @property
    def tokens(self) -> int:
        return self.reported or written_in(self.chunks, self.parts.size)


class Reply:
    def __init__(self, generation: Generation, is_watched: bool = True) -> None:
        """Unless it `is_watched`, its client sees nothing before the end."""
        self.generation = generation
        self.is_watched = is_watched
        self.has_lost_work = False  # whether an attempt's work has ever had to be done again
        self.first_token: float | None = None
        self.must_disconnect = (
            False  # every choice met a stop string that the engine will not stop at
        )
        self.engine_stops = False  # whether the engine was given the stop strings
        self.new_pieces: list[Piece] = []  # what the last `add` or `finish` has for the client
        self._drafts: dict[int, _Draft] = {}
        self._allowance = (
            _SPARE_CHARACTERS + _CHARACTERS_PER_TOKEN * generation.max_tokens * generation.choices
        )
        self._earlier_tokens = 0  # that earlier attempts have left for the client
        self._spent_tokens = 0  # of those, the ones that this attempt need not write again
        self._resent_tokens = 0  # of those, the ones in this attempt's prompt
        self._prompt_tokens = 0
        self._usage: Json | None = None
        self._is_usage_final = False  # no text has come since, and it is of all choices
        self._counts_rise = True  # from chunk to chunk, as when each is of all choices together
        self._last_count = 0
        self._most_chunks = _most_chunks(generation.max_tokens)
        self._is_charged_in_full = False
        self._context: int | None = None

    def written(self) -> list[Part]:
        """Returns the parts that another attempt must go on from, text that is held included."""
        parts = [part for draft in self._drafts.values() for part in draft.parts.parts()]
        held = [draft.stops.held for draft in self._drafts.values() if draft.stops]
        return parts + [Text(text) for text in held if text]

    @property
    def can_start_over(self) -> bool:
        """Another engine can answer from the beginning while the client has seen no answer."""
        return not self.is_watched or not any(draft.parts.text for draft in self._drafts.values())

    @property
    def held_tokens(self) -> int:
        """The tokens of tool calls that the client has not been given yet."""
        return sum(draft.parts.held_tokens for draft in self._drafts.values())

    def begin_attempt(self, context: int | None = None, starts_over: bool = False) -> int:
        """Starts counting anew, for a backend with that context. Returns the tokens left."""
        is_void = not self.written() or (starts_over and not self.is_watched)
        self.has_lost_work |= bool(self.tokens and (is_void or starts_over or self.held_tokens))
        self._prompt_tokens = self.prompt_tokens
        self._earlier_tokens = 0 if is_void else max(self.tokens - self.held_tokens, 0)
        self._usage, self._context = None, context
        if is_void:
            self._drafts.clear()
        for draft in self._drafts.values():
            draft.parts.begin_attempt(thinks_afresh=starts_over)
            draft.chunks, draft.reported, draft.finish_reason = 0, 0, None
            held = draft.stops.held if draft.stops and not starts_over else ""
            if stops := self._new_filter():  # A chat that was flattened has gained some.
                draft.stops, stops.held = stops, held
        # Several choices share the count, but each has the whole length to itself.
        redone = sum(draft.parts.tokens_to_redo(starts_over) for draft in self._drafts.values())
        self._spent_tokens = max(self._earlier_tokens - redone, 0)
        self._resent_tokens = 0 if starts_over else self._spent_tokens
        left = self.generation.max_tokens - self._spent_tokens // self.generation.choices
        self._most_chunks = _most_chunks(left)
        return left

    def assume_written(self) -> None:
        """The engine was left in the middle of work that it shows only at the end."""
        self._is_charged_in_full = True

    def add(self, delta: Delta) -> bool:
        """Returns whether the engine has made progress."""
        if not isinstance(delta.text, str):
            raise BackendError("sent text that is not text")
        if delta.finish_reason in _FAILURE_REASONS:
            raise BackendError("gave up on the reply")
        self._allowance -= len(delta.text) + _CHARACTERS_PER_DELTA
        if self._allowance < 0:
            raise BackendError("went on far past the end of the reply")
        draft = self._drafts.get(delta.index) or self._new_draft(delta.index)
        progress = bool(delta.text or delta.extra)
        if progress:
            draft.chunks += delta.chunks
            self.first_token = self.first_token or time.monotonic()
            self._is_usage_final = False
        if delta.usage:
            progress = self._note_usage(draft, delta) or progress
        if draft.finish_reason:  # past a stop string, waiting only for the usage report
            self.must_disconnect = bool(delta.text) and self.has_ended
            delta.text, delta.extra, delta.logprobs = "", None, None
        else:
            self._cut_at_stop(draft, delta)
        if delta.extra:
            self._allowance -= len(orjson.dumps(delta.extra))
        if delta.logprobs:
            self._allowance -= len(orjson.dumps(delta.logprobs)) // _LOGPROBS_DISCOUNT
        self.new_pieces = draft.parts.add(delta.text, delta.extra, delta.logprobs)
        return progress

    def _note_usage(self, draft: _Draft, delta: Delta) -> bool:
        """Returns whether it shows progress: tokens may be made while their text is held back."""
        is_new, self._usage = delta.usage != self._usage, delta.usage
        if self.generation.choices == 1:
            self._is_usage_final = True
        else:
            self._is_usage_final = not (delta.text or delta.extra or delta.finish_reason)
            own = _count(delta.usage, "completion_tokens")
            if delta.text or delta.extra:
                self._counts_rise &= own > self._last_count
                self._last_count = own
                if own <= self.generation.max_tokens and not self._counts_rise:
                    draft.reported = own
        return is_new and draft.chunks > 0

    def _cut_at_stop(self, draft: _Draft, delta: Delta) -> None:
        if stops := draft.stops:
            delta.text = stops.feed(delta.text)
            if stops.stopped:
                draft.finish_reason, draft.stop_string = "stop", stops.matched
                self.must_disconnect = not self.engine_stops and self.has_ended
                return
        if delta.finish_reason:
            draft.finish_reason = str(delta.finish_reason)
            if delta.stop_string in self.generation.stop:
                draft.stop_string = delta.stop_string
        elif draft.chunks > self._most_chunks:  # the engine pays no heed to max_tokens
            draft.finish_reason = "length"
            self.must_disconnect = self.has_ended

    def _new_draft(self, index: int) -> _Draft:
        if not 0 <= index < self.generation.choices:
            raise BackendError("sent a choice that was not asked for")
        options = self.generation.options
        one_call = bool(options.tools and not options.tools.parallel)
        messages = self.generation.messages if options.offered_tools else None
        parts = Assembler(
            index,
            one_call=one_call,
            shows_reasoning=options.thinking.is_shown,
            holds_calls=not self.is_watched,
            taken_ids=[id_ for message in messages or () if (id_ := message.get("tool_call_id"))],
        )
        self._drafts[index] = draft = _Draft(self._new_filter(), parts)
        return draft

    def _new_filter(self) -> StopFilter | None:
        # An echoed prompt may well hold a stop string, so whoever echoes it has to judge.
        stops = () if self.generation.options.echo else self.generation.stop
        return StopFilter(stops) if stops else None

    def finish(self, *, failed: bool = False) -> Finished:
        """Releases what was held back, and ends the parts unless they would then pass for whole."""
        self.new_pieces = []
        for draft in self._drafts.values():
            if draft.stops and draft.stops.held:
                self.new_pieces += draft.parts.add(draft.stops.flush(), None, None)
                if draft.stops.stopped:
                    draft.finish_reason, draft.stop_string = "stop", draft.stops.matched
            if not failed:
                if draft.finish_reason and draft.parts.ends_inside_call:
                    draft.finish_reason = "length"
                is_cut_short = not draft.finish_reason or self._reason(draft) == "length"
                self.new_pieces += draft.parts.close(is_cut_short)
        choices = [self._choice(index, draft) for index, draft in sorted(self._drafts.items())]
        return Finished(choices or [Choice(0, [], "stop")], self.usage())

    def _choice(self, index: int, draft: _Draft) -> Choice:
        parts, reason = draft.parts.parts(), self._reason(draft)
        if reason in ("stop", "tool_calls"):  # Engines differ in which they say after calls.
            reason = "tool_calls" if any(isinstance(part, ToolCall) for part in parts) else "stop"
        return Choice(index, parts, reason, draft.stop_string, draft.parts.logprobs or None)

    def _reason(self, draft: _Draft) -> Reason:
        is_out_of_tokens = draft.finish_reason == UNSTATED and self.is_at_max_tokens
        return "length" if is_out_of_tokens else _REASONS.get(draft.finish_reason, "stop")

    def end_at_length(self) -> None:
        for draft in self._drafts.values():
            draft.finish_reason = draft.finish_reason or "length"

    @property
    def has_ended_at_length(self) -> bool:
        return any(_REASONS.get(draft.finish_reason) == "length" for draft in self._drafts.values())

    @property
    def is_at_max_tokens(self) -> bool:
        generated = self._spent_tokens + self.attempt_tokens
        return generated >= self.generation.max_tokens * self.generation.choices > 0

    @property
    def has_ended(self) -> bool:
        return len(self._drafts) == self.generation.choices and self.has_no_open_choice

    @property
    def has_no_open_choice(self) -> bool:
        """Every choice that was begun has ended. Some engines ignore `n` and make only one."""
        return bool(self._drafts) and all(draft.finish_reason for draft in self._drafts.values())

    @property
    def text(self) -> str:
        return self._drafts[0].parts.text if 0 in self._drafts else ""

    @property
    def tokens(self) -> int:
        """The tokens that the member is charged for, which leaves out work that was done twice."""
        repeated = sum(draft.parts.repeated_tokens for draft in self._drafts.values())
        tokens = self._earlier_tokens + max(self.attempt_tokens - repeated, 0)
        is_redoing = self._spent_tokens < self._earlier_tokens
        return (
            min(tokens, self.generation.max_tokens * self.generation.choices)
            if is_redoing
            else tokens
        )

    @property
    def attempt_tokens(self) -> int:
        """The tokens generated by the latest attempt."""
        generation = self.generation
        if not (self._drafts or self._is_charged_in_full) or generation.options.echo_only:
            return 0
        beams = max(generation.samplers.get("num_beams", 1), generation.n)
        most = generation.max_tokens * generation.choices // generation.n * beams
        most -= self._spent_tokens
        if self._is_charged_in_full:
            return most
        reported = _count(self._usage, "completion_tokens")
        if self._is_usage_final and 0 < reported <= most:
            return reported
        seen = sum(draft.tokens for draft in self._drafts.values())
        return reply_charge(most, reported if reported >= seen else 0, seen)

    @property
    def prompt_tokens(self) -> int:
        """The prompt's tokens as an engine has counted them, or 0 if none has."""
        reported = _count(self._usage, "prompt_tokens")
        prompts = self.generation.choices // self.generation.n
        reported = prompt_charge(reported, self._context, prompts)
        # A later attempt's prompt includes the reply so far.
        return self._prompt_tokens or (reported and max(reported - self._resent_tokens, 1))

    def usage(self) -> Usage:
        usage = Usage(self.prompt_tokens or estimate_tokens(self.generation), self.tokens)
        if isinstance(reported := self._usage, dict):
            usage.details = {name: reported[name] for name in _DETAILS if reported.get(name)}
            # DeepSeek and Moonshot have names of their own for this count.
            hits = _count(reported, "prompt_cache_hit_tokens") or _count(reported, "cached_tokens")
            if hits:
                usage.details.setdefault("prompt_tokens_details", {"cached_tokens": hits})
        if usage.details:
            of_input, of_output = map(usage.details.get, _DETAILS)
            usage.cached = min(_count(of_input, "cached_tokens"), usage.input)
            usage.reasoning = min(_count(of_output, "reasoning_tokens"), usage.output)
        return usage


def _most_chunks(max_tokens: int) -> int:
    return max_tokens + max_tokens // 4 + 8


def _count(usage: object, name: str) -> int:
    """Returns 0 if the count is missing or makes no sense."""
    count = usage.get(name) if isinstance(usage, dict) else None
    return count if type(count) is int and 0 < count < 2**30 else 0
