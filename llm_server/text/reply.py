"""A reply as it grows: cut at its stop strings, counted, and kept whole for the log."""

import time
from dataclasses import dataclass, field, replace

import orjson

from llm_server.errors import BackendError
from llm_server.generation import Choice, Delta, Generation, Json
from llm_server.text.fitting import estimate_tokens
from llm_server.text.prompts import continued
from llm_server.text.stop_strings import StopFilter

_STANDARD_REASONS = ("stop", "length", "tool_calls", "content_filter")
_FAILURE_REASONS = ("abort", "error")
_STRUCTURED = frozenset({"response_format", "structured_outputs", "json_schema", "echo"})
# Far more than any true reply needs, but a bound on what a broken engine can make us hold.
_CHARACTERS_PER_TOKEN = 512
_CHARACTERS_PER_DELTA = 64
_LOGPROBS_DISCOUNT = 8  # twenty alternatives take that much more room than the token
_SPARE_CHARACTERS = 1 << 22


@dataclass(slots=True)
class _Draft:
    stops: StopFilter | None
    texts: list[str] = field(default_factory=list)
    extras: list[Json] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)
    finish_reason: str | None = None


class Reply:
    """It may span several legs, each one call to a backend."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.first_token: float | None = None
        self.overrun = False  # every choice met a stop string that the engine will not stop at
        self._drafts: dict[int, _Draft] = {}
        self._allowance = (
            _SPARE_CHARACTERS + _CHARACTERS_PER_TOKEN * generation.max_tokens * generation.choices
        )
        self._engine_stops = False
        self._earlier_tokens = 0
        self._prompt_tokens: int | None = None
        self._leg_tokens = 0
        self._leg_usage: Json | None = None

    def next_leg(self) -> Generation:
        """What to ask of a backend: all of the reply, or the rest of it."""
        self._earlier_tokens, self._prompt_tokens = self.tokens, self._reported_prompt_tokens
        self._leg_tokens, self._leg_usage = 0, None
        if self.first_token is None:
            self._earlier_tokens = 0
            self._drafts.clear()
            return self.generation
        draft = self._drafts[0]
        text = "".join(draft.texts) + (draft.stops.held if draft.stops else "")
        left = self.generation.max_tokens - self._earlier_tokens
        return replace(continued(self.generation, text), max_tokens=left)

    def expect_stops(self, from_engine: bool) -> None:
        self._engine_stops = from_engine

    def add(self, delta: Delta) -> bool:
        """Take a backend's delta, leaving in it what the client may see. Returns whether the engine
        has made progress."""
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
            self._leg_tokens += 1
            self.first_token = self.first_token or time.monotonic()
        if delta.usage:
            # Tokens may be made while the engine holds their text back.
            progress = progress or (delta.usage != self._leg_usage and bool(self._leg_tokens))
            self._leg_usage = delta.usage
        if draft.finish_reason:  # past a stop string, waiting only for the usage report
            self.overrun = bool(delta.text) and self.is_complete
            delta.text, delta.extra, delta.logprobs = "", None, None
            return progress
        if draft.stops:
            delta.text = draft.stops.feed(delta.text)
            if delta.finish_reason:
                delta.text += draft.stops.flush()
            if draft.stops.stopped:
                draft.finish_reason = "stop"
                self.overrun = not self._engine_stops and self.is_complete
        draft.texts.append(delta.text)
        if delta.extra:
            self._allowance -= len(orjson.dumps(delta.extra))
            draft.extras.append(delta.extra)
        if delta.logprobs:
            self._allowance -= len(orjson.dumps(delta.logprobs)) // _LOGPROBS_DISCOUNT
            draft.logprobs.append(delta.logprobs)
        draft.finish_reason = draft.finish_reason or delta.finish_reason
        return progress

    def _new_draft(self, index: int) -> _Draft:
        if not 0 <= index < self.generation.choices:
            raise BackendError("sent a choice that was not asked for")
        # An echoed prompt may well hold a stop string, so there the engine alone can judge.
        stops = () if "echo" in self.generation.options else self.generation.stop
        self._drafts[index] = draft = _Draft(StopFilter(stops) if stops else None)
        return draft

    def flush(self) -> list[Delta]:
        """Release what was held as the possible start of a stop string."""
        deltas = []
        for index, draft in self._drafts.items():
            if draft.stops and (text := draft.stops.flush()):
                draft.texts.append(text)
                deltas.append(Delta(text, index))
        return deltas

    def end_at_length(self) -> bool:
        """If no tokens are left to ask for, the reply is whole, even if its engine died there."""
        if self.generation.choices > 1 or self.tokens < self.generation.max_tokens:
            return False
        self._drafts[0].finish_reason = "length"
        return True

    @property
    def is_complete(self) -> bool:
        return len(self._drafts) == self.generation.choices and self.is_concluded

    @property
    def is_concluded(self) -> bool:
        """Every choice that was begun has ended. Some engines ignore `n` and make only one."""
        return bool(self._drafts) and all(draft.finish_reason for draft in self._drafts.values())

    @property
    def can_continue(self) -> bool:
        generation = self.generation
        return (
            generation.choices == 1
            and not generation.batch
            and not self._drafts[0].extras
            and not generation.options.keys() & _STRUCTURED
            and "grammar" not in generation.samplers
        )

    @property
    def text(self) -> str:
        return "".join(self._drafts[0].texts) if 0 in self._drafts else ""

    @property
    def tokens(self) -> int:
        """By the engine's report; for a leg that was cut short without one, by its chunks."""
        return self._earlier_tokens + (_count(self._leg_usage, "completion") or self._leg_tokens)

    @property
    def _reported_prompt_tokens(self) -> int | None:
        # A later leg's prompt includes the reply so far.
        reported = _count(self._leg_usage, "prompt")
        return self._prompt_tokens or (reported and max(reported - self._earlier_tokens, 1))

    def usage(self) -> Json:
        prompt = self._reported_prompt_tokens or estimate_tokens(self.generation)
        tokens = self.tokens
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": tokens,
            "total_tokens": prompt + tokens,
        }
        details = ("prompt_tokens_details", "completion_tokens_details")
        reported = self._leg_usage if isinstance(self._leg_usage, dict) else {}
        return usage | {name: reported[name] for name in details if reported.get(name)}

    def choices(self) -> list[Choice]:
        drafts = self._drafts or {0: _Draft(None)}
        return [_choice(index, draft) for index, draft in sorted(drafts.items())]


def _count(usage: object, kind: str) -> int | None:
    count = usage.get(f"{kind}_tokens") if isinstance(usage, dict) else None
    return count if isinstance(count, int) and 0 < count < 2**30 else None


def _choice(index: int, draft: _Draft) -> Choice:
    reason = draft.finish_reason if draft.finish_reason in _STANDARD_REASONS else "stop"
    logprobs: Json = {}
    for part in draft.logprobs:
        for name, values in part.items():
            if values is not None:
                logprobs.setdefault(name, []).extend(values)
    return Choice(index, "".join(draft.texts), reason, _merged(draft.extras), logprobs or None)


def _merged(extras: list[Json]) -> Json:
    """Pieces of reasoning and of tool calls, joined as a client would join them."""
    names = {name for extra in extras for name in extra} - {"tool_calls"}
    merged: Json = {name: "".join(extra.get(name, "") for extra in extras) for name in names}
    calls: dict[int, list[Json]] = {}
    for extra in extras:
        for at, piece in enumerate(extra.get("tool_calls", ())):
            calls.setdefault(piece.get("index", at), []).append(piece)
    if calls:
        merged["tool_calls"] = [_tool_call(pieces) for _, pieces in sorted(calls.items())]
    return merged


def _tool_call(pieces: list[Json]) -> Json:
    functions = [piece.get("function") or {} for piece in pieces]
    return {
        "id": next((piece["id"] for piece in pieces if piece.get("id")), ""),
        "type": "function",
        "function": {
            part: "".join(function.get(part) or "" for function in functions)
            for part in ("name", "arguments")
        },
    }
