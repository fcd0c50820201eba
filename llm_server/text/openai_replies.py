"""Parts as the fields of an assistant's message, the shape in which chats are taken and logged."""

from dataclasses import replace

from llm_server.events import (
    Part,
    PartDelta,
    PartStart,
    Piece,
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


def change_of(piece: Piece) -> Json:
    if isinstance(piece, PartDelta):
        part = piece.part
        if isinstance(part, Text):
            return {"content": piece.text}
        if isinstance(part, ToolCall):
            more = {"function": {"arguments": piece.text}}
            call = _call(replace(part, arguments=piece.text)) if piece.joined else more
            return {"tool_calls": [{"index": part.number, **call}]}
        return dict.fromkeys(_labels(part), piece.text)
    if isinstance(piece, PartStart) and isinstance(piece.part, ToolCall) and not piece.joined:
        return {"tool_calls": [{"index": piece.part.number, **_call(piece.part)}]}
    return {}


def usage_fields(usage: Usage) -> Json:
    counts = {"prompt_tokens": usage.input, "completion_tokens": usage.output}
    return counts | {"total_tokens": usage.input + usage.output} | usage.details


def _labels(part: Reasoning | Refusal) -> tuple[str, ...]:
    return part.labels if isinstance(part, Reasoning) else ("refusal",)


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function, **call.extra}
