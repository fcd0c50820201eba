"""A coding agent's session, in each dialect. Every turn is the last one and a little more."""

import functools
import random
from typing import Any

Json = dict[str, Any]

TOOL = "tool_0"

_NAMES = ("path", "line", "count", "result", "value", "index", "token", "state", "config", "reply")
_ROUND_CHARS = 2280  # With 150 rounds, 40 tools and the system prompt, a turn has 400 KB.


def _code(dice: random.Random, characters: int) -> str:
    text = ""
    while len(text) < characters:
        one, two, three = dice.choices(_NAMES, k=3)
        text += f"    {one}_{dice.randrange(999)} = "
        text += f'{two}.get("{three}", [{one}, {dice.random():.3f}])\n'
    return text[:characters]


@functools.cache
def _tools() -> list[Json]:
    dice = random.Random(0)
    fields = {name: {"type": "string", "description": f"The {name} to use."} for name in _NAMES[:4]}
    schema = {"type": "object", "properties": fields, "required": ["path"]}
    return [
        {"name": f"tool_{number}", "description": _code(dice, 600), "parameters": schema}
        for number in range(40)
    ]


@functools.cache
def _round(number: int) -> tuple[str, str, str, str]:
    """Returns a call's id, what the model said before it, its path and its result."""
    dice = random.Random(number)
    result = _code(dice, _ROUND_CHARS - 300) + (" \N{CHECK MARK}" if number % 10 == 0 else "")
    return f"call_{number:08}", f"Next I will read part {number}.", f"src/part_{number}.py", result


@functools.cache
def _system() -> str:
    return _code(random.Random(-1), 8000)


def chat_turn(rounds: range, last: str) -> Json:
    messages: list[Json] = [
        {"role": "system", "content": _system()},
        {"role": "user", "content": "Go."},
    ]
    for call_id, said, path, result in map(_round, rounds):
        function = {"name": TOOL, "arguments": f'{{"path": "{path}"}}'}
        call = {"id": call_id, "type": "function", "function": function}
        messages.append({"role": "assistant", "content": said, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
    tools = [{"type": "function", "function": tool} for tool in _tools()]
    return {"messages": [*messages, {"role": "user", "content": last}], "tools": tools}


def anthropic_turn(rounds: range, last: str) -> Json:
    messages: list[Json] = [{"role": "user", "content": "Go."}]
    for call_id, said, path, result in map(_round, rounds):
        use = {"type": "tool_use", "id": call_id, "name": TOOL, "input": {"path": path}}
        answer = {"type": "tool_result", "tool_use_id": call_id, "content": result}
        messages.append({"role": "assistant", "content": [{"type": "text", "text": said}, use]})
        messages.append({"role": "user", "content": [answer]})
    tools = [
        {
            "name": tool["name"],
            "description": tool["description"],
            "input_schema": tool["parameters"],
        }
        for tool in _tools()
    ]
    return {
        "system": _system(),
        "messages": [*messages, {"role": "user", "content": last}],
        "tools": tools,
    }


def responses_turn(rounds: range, last: str) -> Json:
    items: list[Json] = [{"role": "user", "content": "Go."}]
    for call_id, said, path, result in map(_round, rounds):
        arguments = f'{{"path": "{path}"}}'
        items.append({"role": "assistant", "content": [{"type": "output_text", "text": said}]})
        items.append(
            {"type": "function_call", "call_id": call_id, "name": TOOL, "arguments": arguments}
        )
        items.append({"type": "function_call_output", "call_id": call_id, "output": result})
    tools = [{"type": "function", **tool} for tool in _tools()]
    return {
        "instructions": _system(),
        "input": [*items, {"role": "user", "content": last}],
        "tools": tools,
    }
