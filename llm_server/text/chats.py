"""Builds a chat in the shape that engines take, for dialects that have another.

One chat gives the same messages whichever dialect it came in, and a longer chat begins with the
messages of the shorter. Strict templates want one system message, first, and then turns that
alternate, so neighbours of one role are merged.
"""

import base64
import contextlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field

import orjson

from llm_server.events import ToolCall
from llm_server.generation import Generation, Json
from llm_server.messages import ContentPart, Message, check_link

_PACKED = "__x__"
_DEEPEST_ARGUMENTS = 200  # a reply that holds deeper ones could not be encoded


@dataclass(frozen=True, slots=True)
class Image:
    url: str

    @classmethod
    def checked(cls, url: str, media_hosts: Iterable[str]) -> "Image":
        check_link(url, "image", media_hosts)
        return cls(url)


Content = list[str | Image]


@dataclass(slots=True)
class _Turn:
    role: str
    messages: list[Content] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)  # of its calls, as tool messages

    @property
    def is_blank(self) -> bool:
        """A reply that ran out of tokens while reasoning leaves a blank turn."""
        return not (self.messages or self.calls or self.results)


class Chat:
    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._tool_images: set[str] = set()

    def system(self, content: Content) -> None:
        """A later system message joins the user's turn, so that the cached prefix stays the
        same."""
        if any(content):
            is_first = not self._turns or self._turns[-1].role == "system"
            self._turn("system" if is_first else "user").messages.append(content)

    def user(self, content: Content) -> None:
        self._turn("user").messages.append(content)

    def assistant(self, text: str, goes_on: bool = False) -> None:
        """A text that `goes_on` is more of the last, which a call or reasoning interrupted."""
        turn = self._turn("assistant")
        if goes_on and turn.messages:
            turn.messages[-1] = [f"{turn.messages[-1][0]}{text}"]
        elif text:
            turn.messages.append([text])

    def reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").thoughts.append(text)

    def call(self, call_id: str, name: str, arguments: Json | str) -> None:
        """Engines refuse a chat that holds broken arguments, though their own model made them."""
        parsed = arguments_of(arguments) if isinstance(arguments, str) else arguments
        function = {"name": name, "arguments": json.dumps(parsed, ensure_ascii=False)}
        call_id, extra = _unpacked(call_id)
        call = {**extra, "id": call_id, "type": "function", "function": function}
        self._turn("assistant").calls.append(call)

    def result(self, call_id: str, content: Content) -> None:
        """A result must follow its call directly and hold only text, so images come in the next
        turn."""
        latest = reversed(self._turns[-2:])
        caller = next((turn for turn in latest if turn.role == "assistant"), None)
        text = "\n".join([part for part in content if isinstance(part, str)])
        message: Message = {"role": "tool", "tool_call_id": _unpacked(call_id)[0], "content": text}
        (caller or self._turn("assistant")).results.append(message)
        if images := [part for part in content if isinstance(part, Image)]:
            self.user([*images])
            self._tool_images.update(image.url for image in images)

    def put_into(self, generation: Generation, may_continue: bool = True) -> None:
        """A last turn of the assistant's is the start of its reply."""
        turns = self._turns
        generation.messages = [message for turn in turns for message in _messages(turn)]
        generation.tool_images = frozenset(self._tool_images)
        is_open = turns and turns[-1].role == "assistant" and turns[-1].messages
        if may_continue and is_open and not (turns[-1].calls or turns[-1].results):
            generation.options.prefill = True

    def _turn(self, role: str) -> _Turn:
        if role != "assistant" and self._turns and self._turns[-1].is_blank:
            self._turns.pop()  # it would give no message, so its neighbours must merge
        if not self._turns or self._turns[-1].role != role or self._turns[-1].results:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def packed_id(call: ToolCall) -> str:
    """Some APIs sign their calls and want the signature back. Most dialects return only the id."""
    extra = base64.urlsafe_b64encode(orjson.dumps(call.extra)).decode().rstrip("=")
    return f"{call.id}{_PACKED}{extra}" if call.extra else call.id


def _unpacked(packed: str) -> tuple[str, Json]:
    call_id, is_packed, extra = packed.partition(_PACKED)
    if is_packed:
        with contextlib.suppress(ValueError):
            return call_id, arguments_of(base64.urlsafe_b64decode(f"{extra}==").decode())
    return packed, {}


def arguments_of(text: str) -> Json:
    return _object_in(text) or {}


def is_whole(arguments: str) -> bool:
    return _object_in(arguments) is not None


def _object_in(text: str) -> Json | None:
    with contextlib.suppress(orjson.JSONDecodeError):
        parsed = orjson.loads(text)
        if isinstance(parsed, dict) and is_shallow(parsed, _DEEPEST_ARGUMENTS):
            return parsed
    return None


def is_shallow(value: Json, depth: int) -> bool:
    level: list[Json | list[object]] = [value]
    for _ in range(depth):
        values = (v for item in level for v in (item.values() if isinstance(item, dict) else item))
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return True
    return False


def _messages(turn: _Turn) -> list[Message]:
    message: Message = {"role": turn.role, "content": _content(turn.messages)}
    if turn.role != "assistant":
        return [message]
    if turn.thoughts:
        message["reasoning_content"] = "".join(turn.thoughts)
    if turn.calls:
        message |= {"content": message["content"] or None, "tool_calls": turn.calls}
    return [message, *turn.results] if turn.messages or turn.calls else turn.results


def _content(messages: list[Content]) -> str | list[ContentPart]:
    """Parts are joined as engines join them, and messages with a blank line."""
    if all(isinstance(part, str) for content in messages for part in content):
        return "\n\n".join(["\n".join(map(str, content)) for content in messages if any(content)])
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": part.url}}
        for content in messages
        for part in content
        if part
    ]
