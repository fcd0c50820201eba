"""A chat's messages, in the one shape that every dialect builds and every engine is given.

It is OpenAI's shape. Only the fields named here reach an engine.
"""

import contextlib
from collections.abc import Iterable
from itertools import groupby
from typing import Annotated, Any, Literal, NotRequired, cast

import orjson
from pydantic import BeforeValidator, Field
from typing_extensions import TypedDict

from llm_server.errors import InvalidRequest

_MANY_PARTS = 40
_THINKING = ("thinking", "reasoning", "redacted_thinking")


class Link(TypedDict):
    url: str
    detail: NotRequired[str | None]


class Audio(TypedDict):
    data: str
    format: str


Media = Annotated[Link, BeforeValidator(lambda url: {"url": url} if isinstance(url, str) else url)]


class ContentPart(TypedDict):
    """The field that `type` names is required. Only text and media are left in a normalised one."""

    type: Literal[
        "text", "refusal", "image_url", "audio_url", "video_url", "input_audio",
        "thinking", "reasoning", "redacted_thinking", "file",
    ]  # fmt: skip
    thinking: NotRequired[str | list[dict[str, Any]] | None]
    text: NotRequired[str | None]
    refusal: NotRequired[str | None]
    image_url: NotRequired[Media | None]
    audio_url: NotRequired[Media | None]
    video_url: NotRequired[Media | None]
    input_audio: NotRequired[Audio | None]


def _join_text_parts(parts: object) -> object:
    """Joins text parts where there are very many, as engines do. Each costs us at every step."""
    if not isinstance(parts, list) or len(parts) <= _MANY_PARTS:
        return parts
    joined: list[object] = []
    for is_text, run in groupby(parts, _is_text):
        if is_text:
            joined.append({"type": "text", "text": "\n".join([part["text"] for part in run])})
        else:
            joined += run
    return joined


def _is_text(part: object) -> bool:
    return type(part) is dict and part.get("type") == "text" and type(part.get("text")) is str


ContentParts = Annotated[
    list[ContentPart], Field(fail_fast=True), BeforeValidator(_join_text_parts)
]


class Message(TypedDict):
    role: Annotated[str, Field(min_length=1, max_length=64)]  # a template may know unusual ones
    content: NotRequired[str | ContentParts | None]
    name: NotRequired[str | None]
    tool_calls: NotRequired[Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None]
    tool_call_id: NotRequired[str | None]
    reasoning: NotRequired[str | None]
    reasoning_content: NotRequired[str | None]  # A normalised message has only this name.


def normalised(message: Message, media_hosts: Iterable[str] = ()) -> Message:
    """Returns a validated message without its empty fields. Refuses links to other hosts."""
    kept = cast(Message, {k: value for k, value in message.items() if value or value == ""})
    if kept["role"] == "developer":  # OpenAI's newer name, which open models' templates lack
        kept["role"] = "system"
    if thought := kept.pop("reasoning", None):
        kept.setdefault("reasoning_content", thought)
    if calls := kept.get("tool_calls"):
        kept["tool_calls"] = [_with_valid_arguments(call) for call in calls]
    if isinstance(content := kept.get("content"), list):
        if thought := "".join([_thought_in(part) for part in content if part["type"] in _THINKING]):
            kept.setdefault("reasoning_content", thought)
        spoken = (part for part in content if part["type"] not in _THINKING)
        kept["content"] = [
            _normalised_part(part, kept["role"], media_hosts) for part in spoken
        ] or ""
    elif content is None:
        kept["content"] = None if "tool_calls" in kept else ""
    return kept


def left_out(what: str) -> str:
    """Returns the note that stands for something in a tool's result that the model cannot read."""
    return f"[{what} was left out here, since this model cannot read it.]"


def _thought_in(part: ContentPart) -> str:
    thought = part.get("thinking") or part.get("text") or ""
    return (
        thought if isinstance(thought, str) else "".join([str(p.get("text", "")) for p in thought])
    )


def _with_valid_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Engines refuse a chat that holds empty or broken arguments, though a model wrote them."""
    if not isinstance(function := call.get("function"), dict):
        return call
    if isinstance(arguments := function.get("arguments"), str):
        with contextlib.suppress(orjson.JSONDecodeError):
            if isinstance(orjson.loads(arguments), dict):
                return call
    valid = orjson.dumps(arguments).decode() if isinstance(arguments, dict) else "{}"
    return call | {"function": function | {"arguments": valid}}


def _normalised_part(part: ContentPart, role: str, media_hosts: Iterable[str]) -> ContentPart:
    kind = part["type"]
    if kind == "file" and role == "tool":
        return ContentPart(type="text", text=left_out("A file"))
    if kind == "file":
        raise InvalidRequest("This server takes no content part of type file.", field="messages")
    value: Any = part.get(kind)
    if value is None:
        message = f"A content part of type {kind} needs the field {kind}."
        raise InvalidRequest(message, field="messages")
    if kind.endswith("_url"):
        check_link(value["url"], kind, media_hosts)
    elif kind == "input_audio" and ":" in value["data"][:16]:  # llama.cpp would fetch this too
        check_link(value["data"], kind, media_hosts)
    name = "text" if kind == "refusal" else kind
    return cast(ContentPart, {"type": name, name: value})


def check_link(url: str, kind: str, media_hosts: Iterable[str]) -> None:
    """An engine would fetch any other URL from inside its owner's network."""
    # A plain prefix is compared, so that no parser can read another host out of it than we did.
    starts = [f"{scheme}://{host}/" for scheme in ("https", "http") for host in media_hosts]
    if not url.startswith(("data:", *starts)):
        hosts = "".join(f", or a link to {host}" for host in media_hosts)
        raise InvalidRequest(f"The {kind} must be a data: URL{hosts}.", field="messages")


def content_text(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join([part["text"] or "" for part in content if part["type"] == "text"])


def message_text(message: Message) -> str:
    """Returns the text of the content, followed by any tool calls."""
    calls = message.get("tool_calls")
    text = content if type(content := message.get("content")) is str else content_text(message)
    return "\n".join(filter(None, [text, *map(_call_text, calls)])) if calls else text


def _call_text(call: dict[str, Any]) -> str:
    function = call.get("function")
    if type(function) is not dict:
        return orjson.dumps(call).decode()
    return f"{function.get('name')}({function.get('arguments')})"


def media_in(messages: Iterable[Message]) -> list[ContentPart]:
    contents = [parts for message in messages if isinstance(parts := message.get("content"), list)]
    return [part for parts in contents for part in parts if part["type"] != "text"]
