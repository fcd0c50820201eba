"""Reads a stored chat, also one that has lost its start or its end and so is no longer JSON."""

import contextlib
import re
from typing import NamedTuple

import orjson

from llm_server.errors import MALFORMED
from llm_server.generation import Json
from llm_server.messages import Message, media_in, message_text

CUT = "cut"  # the role that stands where text is missing

_PLAIN_APIS = ("kobold", "ooba", "openai-completions")
_PREVIEW_CHARACTERS = 100
_TEXT = r'((?:[^"\\]++|\\u\w{4}|\\[^u])*+)'
_FIELD = re.compile(rf'"(role|content|text)":"{_TEXT}')  # inside a text, quotes are escaped


class Turn(NamedTuple):
    role: str
    text: str


def turns_of(api: str, prompt: str | None) -> list[Turn]:
    """Returns no turns for a prompt that is not a chat."""
    if not prompt or api.startswith(_PLAIN_APIS):
        return []
    try:
        messages = orjson.loads(prompt)
    except orjson.JSONDecodeError:
        return _salvaged(prompt)
    with contextlib.suppress(*MALFORMED):
        return [Turn(message["role"], _shown(message)) for message in messages]
    return []


def _shown(message: Message) -> str:
    """Media are never stored, so a placeholder stands for each."""
    kinds = (
        part["type"].removesuffix("_url").removeprefix("input_") for part in media_in([message])
    )
    return "\n".join(filter(None, [*(f"[{kind}]" for kind in kinds), message_text(message)]))


def reply_parts(response: str | None) -> list[Turn]:
    """A reply with reasoning, tool calls or several choices is stored as JSON."""
    if response and response.startswith('[{"text":'):
        with contextlib.suppress(*MALFORMED):
            return [
                part for choice in orjson.loads(response) for part in _parts(choice) if part.text
            ]
    return [Turn("", response)] if response else []


def _parts(choice: Json) -> list[Turn]:
    calls = message_text({"role": "assistant", "tool_calls": choice.get("tool_calls")})
    return [
        Turn("reasoning", choice.get("reasoning", "")),
        Turn("text", choice["text"]),
        Turn("tool calls", calls),
    ]


def _salvaged(prompt: str) -> list[Turn]:
    has_start = prompt.startswith('[{"')
    if not has_start and not prompt.endswith("}]"):
        return []
    turns = []
    if not has_start:
        rest = re.match(_TEXT, prompt)
        turns = [Turn(CUT, "The start was not stored."), Turn("…", _unescaped(rest and rest[1]))]
    for field, text in _FIELD.findall(prompt):
        if field == "role" or not turns:
            turns.append(Turn(text if field == "role" else "…", ""))
        if field != "role":
            turns[-1] = Turn(turns[-1].role, turns[-1].text + _unescaped(text))
    return [*turns, Turn(CUT, "The rest was not stored.")] if has_start else turns


def _unescaped(text: str | None) -> str:
    try:
        return str(orjson.loads(f'"{text or ""}"'))
    except orjson.JSONDecodeError:
        return text or ""


def readable(api: str, prompt: str | None) -> str:
    turns = turns_of(api, prompt)
    return "\n".join(turn.text for turn in turns if turn.role != CUT) if turns else prompt or ""


def preview(api: str, prompt: str | None) -> str:
    """Returns what was asked: the start of the user's last message, or the end of a plain
    prompt."""
    turns = [turn for turn in turns_of(api, prompt) if turn.text and turn.role != CUT]
    asked = [turn for turn in turns if turn.role == "user"] or turns
    text = " ".join((asked[-1].text if asked else prompt or "").split())
    if len(text) <= _PREVIEW_CHARACTERS:
        return text
    return f"{text[:_PREVIEW_CHARACTERS]}…" if asked else f"…{text[-_PREVIEW_CHARACTERS:]}"
