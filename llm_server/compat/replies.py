"""The released events, which held replies in OpenAI's shapes, and the way to and from ours."""

from dataclasses import dataclass
from typing import Any

from llm_server import events
from llm_server.events import Failed, Queued, Working
from llm_server.generation import Delta, Json
from llm_server.text.assembler import Assembler
from llm_server.text.messages import beside_content, change_of, usage_fields


@dataclass(slots=True)
class Choice:
    index: int
    text: str
    finish_reason: str
    extra: Json
    logprobs: Json | None


@dataclass(slots=True)
class Finished:
    choices: list[Choice]
    usage: Json


Event = Delta | Queued | Working | Finished | Failed


def old_event(event: events.Event) -> Event | None:
    """None for one that the release did not have."""
    if isinstance(event, events.Finished):
        return Finished([old_choice(it) for it in event.choices], usage_fields(event.usage))
    if isinstance(event, events.Piece):
        change, logprobs = change_of(event), getattr(event, "logprobs", None)
        return old_delta(event.choice, change, logprobs) if change or logprobs else None
    return event


def old_delta(index: int, change: Json, logprobs: Json | None = None) -> Delta:
    extra = {name: value for name, value in change.items() if name != "content"}
    return Delta(change.get("content", ""), index, extra or None, logprobs)


def old_choice(choice: events.Choice) -> Choice:
    extra = beside_content(choice.parts)
    return Choice(choice.index, choice.text, choice.reason, extra, choice.logprobs)


def new_events(event: Event) -> list[Any]:
    if isinstance(event, Delta):
        return list(_pieces(event))
    return [new_result(event) if isinstance(event, Finished) else event]


def new_result(result: Finished) -> events.Finished:
    details = {name: value for name, value in result.usage.items() if not name.endswith("_tokens")}
    counts = (result.usage.get(name, 0) for name in ("prompt_tokens", "completion_tokens"))
    usage = events.Usage(next(counts), next(counts), details=details)
    return events.Finished([new_choice(choice) for choice in result.choices], usage)


def new_choice(choice: Any) -> events.Choice:
    assembler = Assembler(choice.index)
    assembler.add(choice.text, choice.extra, None)
    parts = assembler.parts()
    return events.Choice(choice.index, parts, choice.finish_reason, logprobs=choice.logprobs)


def _pieces(delta: Delta) -> list[events.Piece]:
    """Each delta stands alone here, so a call's pieces keep the number that they came with."""
    extra = dict(delta.extra or {})
    calls = extra.pop("tool_calls", ())
    pieces = Assembler(delta.index).add(delta.text, extra, delta.logprobs)
    for piece in calls:
        function = piece.get("function") or {}
        number = piece.get("index", 0)
        call = events.ToolCall(piece.get("id", ""), function.get("name", ""), number=number)
        starts, arguments = bool(call.id or call.name), function.get("arguments")
        if arguments:
            pieces.append(events.PartDelta(number, call, arguments, delta.index, joined=starts))
        elif starts:
            pieces.append(events.PartStart(number, call, delta.index))
    return pieces


class OldReply:
    def flush(self: Any) -> list[Delta]:
        self.finish(failed=True)
        return [delta for delta in map(old_event, self.news) if isinstance(delta, Delta)]

    def choices(self: Any) -> list[Choice]:
        return [old_choice(choice) for choice in self.so_far().choices]

    def usage(self: Any) -> Json:
        return usage_fields(self.so_far().usage)
