"""A chat's messages. Only the fields named here reach an engine."""

from itertools import groupby
from typing import Annotated, Literal, NotRequired, cast

from pydantic import BeforeValidator, Field
from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from llm_server.config.schema import Settings
from llm_server.errors import InvalidRequest
from llm_server.generation import Json
from llm_server.routes.http.media import check_link
from llm_server.sampling import FAIL_FAST

_MANY_PARTS = 40


class Link(TypedDict):
    url: str
    detail: NotRequired[str | None]


class Audio(TypedDict):
    data: str
    format: str


Media = Annotated[
    Link, BeforeValidator(lambda link: {"url": link} if isinstance(link, str) else link)
]


class Part(TypedDict):
    """The field that `type` names is required."""

    type: Literal["text", "refusal", "image_url", "audio_url", "video_url", "input_audio"]
    text: NotRequired[str | None]
    refusal: NotRequired[str | None]
    image_url: NotRequired[Media | None]
    audio_url: NotRequired[Media | None]
    video_url: NotRequired[Media | None]
    input_audio: NotRequired[Audio | None]


def _with_text_joined(parts: object) -> object:
    """Where there are very many. Engines join them too, and each costs us at every step."""
    if not isinstance(parts, list) or len(parts) <= _MANY_PARTS:
        return parts
    joined: list[object] = []
    for is_text, group in groupby(parts, _is_text):
        run = list(group)
        joined += (
            [{"type": "text", "text": "\n".join([it["text"] for it in run])}] if is_text else run
        )
    return joined


def _is_text(part: object) -> bool:
    return type(part) is dict and part.get("type") == "text" and type(part.get("text")) is str


class Message(TypedDict):
    role: Annotated[
        str, Field(min_length=1, max_length=64)
    ]  # a template may know more than the usual
    content: NotRequired[
        str | Annotated[list[Part], FAIL_FAST, BeforeValidator(_with_text_joined)] | None
    ]
    name: NotRequired[str | None]
    tool_calls: NotRequired[Annotated[list[Json], FAIL_FAST] | None]
    tool_call_id: NotRequired[str | None]
    reasoning: NotRequired[str | None]
    reasoning_content: NotRequired[str | None]


def for_engine(message: Message, settings: Settings) -> Json:
    fields: Json = {name: value for name, value in message.items() if value not in (None, [])}
    if fields["role"] == "developer":  # OpenAI's newer name, which open models' templates lack
        fields["role"] = "system"
    if isinstance(content := fields.get("content"), list):
        fields["content"] = [_part(part, settings) for part in content]
    elif content is None:
        fields["content"] = None if "tool_calls" in fields else ""
    return fields


def _part(part: Part, settings: Settings) -> Json:
    kind = part["type"]
    if (value := cast(Json, part).get(kind)) is None:
        raise InvalidRequest(
            f"A content part of type {kind} needs the field {kind}.", field="messages"
        )
    if kind.endswith("_url"):
        check_link(value["url"], kind, settings)
    elif kind == "input_audio" and ":" in value["data"][:16]:  # llama.cpp would fetch this too
        check_link(value["data"], kind, settings)
    return {"type": "text", "text": value} if kind == "refusal" else {"type": kind, kind: value}
