"""Reads a stream of OpenAI's chunks, as engines really send them."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from llm_server.generation import UNSTATED, Delta, Json
from llm_server.llm.base import Deltas
from llm_server.text.stop_strings import StopFilter
from llm_server.util.deadlines import give_up_after
from llm_server.wire.failures import status_in
from llm_server.wire.framing import DONE, LULL, sse_stream
from llm_server.wire.pacing import Pace

_EXTRA_FIELDS = ("tool_calls", "reasoning", "reasoning_content", "refusal")
_THINKING = ("thinking", "reasoning")
_LAST_BYTES_SECONDS = 0.05
_OPENING, _CLOSING = "<think>", "</think>"


def read_chunks(
    chunks: Iterator[bytes], choices: int, failure: Callable[[int, object], Exception], pace: Pace
) -> Deltas:
    unfinished: dict[int, bool] = {}
    for event in _joined(sse_stream(chunks), pace):
        if event.__class__ is Delta:
            unfinished[0] = pace.is_flowing = True
            yield event
            continue
        if event is DONE:
            for at in filter(unfinished.get, unfinished):
                yield Delta("", at, finish_reason=UNSTATED)
            with give_up_after(_LAST_BYTES_SECONDS):  # so that the connection can be used again
                for _ in chunks:
                    pass
            return
        if entries := event.get("choices"):
            if event.get("error"):
                raise failure(status_in(event), event)
            for entry in entries:
                delta = delta_of(entry, event.get("usage"))
                if choices == 1:  # some count their chunks here
                    delta.index = 0
                if delta.text or delta.extra or delta.finish_reason:
                    unfinished[delta.index] = pace.is_flowing = not delta.finish_reason
                yield delta
        elif event.get("error") or event.get("object") == "error":
            raise failure(status_in(event), event)
        elif usage := event.get("usage"):
            yield Delta("", usage=usage)


def _joined(events: Iterator[Any], pace: Pace) -> Iterator[Any]:
    """As far as the pace allows, plain text that arrived together goes on as one Delta."""
    room, texts, usage = pace.max_joined, [], None
    for event in events:
        is_lull = event is LULL
        if not is_lull and room and pace.is_batching and (text := _only_text(event)):
            texts.append(text)
            room, usage = room - 1, event.get("usage")
            continue
        if texts:
            yield Delta("".join(texts), usage=usage, chunks=len(texts))
            texts = []
        if not is_lull:
            yield event


def _only_text(event: Any) -> str | None:
    entries = None if event is DONE else event.get("choices")
    if not entries or len(entries) > 1 or "error" in event:
        return None
    entry = entries[0]
    if entry.get("finish_reason") or entry.get("logprobs") or "message" in entry:
        return None
    delta = entry.get("delta")
    text = entry.get("text") if delta is None else len(delta) == 1 and delta.get("content")
    return text if text.__class__ is str else None


def delta_of(choice: Json, usage: Json | None) -> Delta:
    extra = None
    if (message := choice.get("delta") or choice.get("message")) is None:
        text = choice.get("text")
    else:
        text = message.get("content")
        if len(message) > 1 or text.__class__ is not str:
            text, extra = _taken_apart(message)
    index, reason = choice.get("index") or 0, choice.get("finish_reason")
    delta = Delta(text or "", int(index), extra, choice.get("logprobs"), None, usage)
    if reason and reason != "null":
        delta.finish_reason = str(reason).lower()
        # vLLM's name, and SGLang's. Either may also be a token's id.
        matched = choice.get("stop_reason") or choice.get("matched_stop")
        delta.stop_string = matched if isinstance(matched, str) else None
    return delta


def _taken_apart(message: Json) -> tuple[Any, Json]:
    """Returns the text and the other fields, with any reasoning under one of its usual names."""
    extra = {name: message[name] for name in _EXTRA_FIELDS if message.get(name)}
    text = message.get("content")
    thought = _text_in(message.get("thinking") or message.get("reasoning_details"))
    if isinstance(text, list):
        thought += _text_in([part for part in text if _is_thinking(part)])
        text = _text_in([part for part in text if not _is_thinking(part)])
    for name in extra.keys() & {"reasoning", "reasoning_content"}:
        extra[name], thought = _text_in(extra[name]), ""
    if thought:
        extra["reasoning_content"] = thought
    if call := message.get("function_call"):
        extra.setdefault("tool_calls", [{"index": 0, "function": call}])
    return text, extra


def _is_thinking(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _THINKING


def _text_in(value: Any) -> str:
    if isinstance(value, list):
        return "".join(map(_text_in, value))
    if isinstance(value, dict):
        return _text_in(next(filter(None, map(value.get, ("text", *_THINKING, "summary"))), ""))
    return "" + (value or "")


def completion_logprobs(entries: list[Json], offset: int) -> Json:
    """Converts the logprobs of an engine that gives them in chat's shape on both routes."""
    return {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [
            {top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries
        ],
        "text_offset": [offset] * len(entries),
    }


def is_reasoning(first: Delta) -> bool:
    """Tells whether a reply that begins with this piece seems to be reasoning."""
    has_field = any(name.startswith("reasoning") for name in first.extra or ())
    return has_field or first.text.lstrip().startswith(_OPENING[:-1])


def with_think_tags_parsed(deltas: Deltas, choices: int) -> Deltas:
    """Turns a `<think>` block that opens a reply into reasoning. Tags further on are text."""
    parsers = {index: _ThinkTags() for index in range(choices)}
    with closing(deltas):
        for delta in deltas:
            parser = parsers.get(delta.index)
            if parser and isinstance(delta.text, str) and not parser.parse(delta):
                del parsers[delta.index]
            yield delta
            if not parsers:
                break
        yield from deltas


class _ThinkTags:
    def __init__(self) -> None:
        self._held = ""
        self._has_thought = False  # A model whose thinking is off may write an empty block.
        self._closing: StopFilter | None = None

    def parse(self, delta: Delta) -> bool:
        """Changes the piece in place, and returns whether later ones must be looked at too."""
        text, is_last = self._held + delta.text, bool(delta.finish_reason)
        self._held = delta.text = ""
        if self._closing is None:
            start = text.lstrip()
            if not start.startswith(_OPENING):
                is_undecided = _OPENING.startswith(start) and not (is_last or delta.extra)
                self._held, delta.text = (text, "") if is_undecided else ("", text)
                return is_undecided
            text, self._closing = start.removeprefix(_OPENING), StopFilter((_CLOSING,))
        answer = (self._closing.held + text).partition(_CLOSING)[2]
        thought = self._closing.feed(text) + (self._closing.flush() if is_last else "")
        self._has_thought |= bool(thought.strip())
        if thought and self._has_thought:
            delta.extra = (delta.extra or {}) | {"reasoning": thought}
        delta.text = answer if self._has_thought else answer.lstrip("\n")
        return not self._closing.stopped
