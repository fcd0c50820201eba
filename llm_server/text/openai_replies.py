"""Parts as the fields of an assistant's message, the shape in which chats are taken and logged."""

from dataclasses import replace
from itertools import zip_longest

from llm_server.events import (
    Part,
    PartDelta,
    Reasoning,
    Refusal,
    Text,
    ToolCall,
    Usage,
)
from llm_server.generation import Json


def beside_content(parts: list[Part]) -> Json:
    fields: Json = {}
    for part in parts:
        if isinstance(part, ToolCall):
            fields.setdefault("tool_calls", []).append(_call(part))
        elif not isinstance(part, Text):
            for label in _labels(part):
                fields[label] = fields.get(label, "") + part.text
    return fields


def change_of(piece: PartDelta) -> Json:
    """Returns what a piece adds to the message."""
    part = piece.part
    if isinstance(part, Text):
        return {"content": piece.text}
    if isinstance(part, ToolCall):
        return {
            "tool_calls": [{"index": part.number, **_call(replace(part, arguments=piece.text))}]
        }
    return dict.fromkeys(_labels(part), piece.text)


def usage_fields(usage: Usage) -> Json:
    counts = {"prompt_tokens": usage.input, "completion_tokens": usage.output}
    return counts | {"total_tokens": usage.input + usage.output} | usage.details


def _labels(part: Reasoning | Refusal) -> tuple[str, ...]:
    """Each client knows one of the two names for reasoning."""
    return ("reasoning", "reasoning_content") if isinstance(part, Reasoning) else ("refusal",)


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function, **call.extra}


def logprob_entries(logprobs: Json) -> list[Json]:
    """Returns an entry for each token in chat's shape, also for the logprobs of a raw prompt."""
    if "tokens" not in logprobs:
        return list(logprobs.get("content") or ())
    columns = (logprobs.get(name) or () for name in ("tokens", "token_logprobs", "top_logprobs"))
    return [
        _entry(token, logprob) | {"top_logprobs": [_entry(*other) for other in (top or {}).items()]}
        for token, logprob, top in zip_longest(*columns)
    ]


def _entry(token: str, logprob: float) -> Json:
    return {"token": token, "logprob": logprob, "bytes": list(token.encode())}
