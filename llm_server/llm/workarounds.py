"""Other forms of a request, for when only its refusal shows that an engine wants one.

Each is tried once, and remembered for the model if it works. They are applied in the order of the
table. Those that change a history give the same result for its start on every turn.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import NamedTuple

from llm_server.generation import Json
from llm_server.llm.chat_form import with_reasoning_as

STOPS_CUT_REASONING = "Stop strings would cut this model's reasoning short."

# In this order, a level that is refused leads to the next one, and in the end to none at all.
_NEAREST_EFFORT = {"max": "xhigh", "xhigh": "high", "high": "medium"}
_NEAREST_EFFORT |= {"none": "minimal", "minimal": "low", "low": "medium", "medium": ""}
_UNKNOWN = (
    r"(?:unsupported|unknown|unrecognized|unexpected|extra|not (?:permitted|allowed|supported))"
)
# Some APIs take no effort beside tools, which says nothing about other requests.
_ABOUT_A_LEVEL = r"(?s)^(?!.*\btools?\b).*effort"
_CALL_FIELDS = ("id", "type", "function")
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class Workaround(NamedTuple):
    """Another form of a request, for an engine that has refused the usual one."""

    words: str  # a regular expression that matches the refusal, in any letter case
    change: Callable[[Json], Json]  # returns the body in the other form
    is_lasting: bool = True  # if it works, the model's later requests get it at once


def without(*names: str) -> Callable[[Json], Json]:
    return lambda body: {name: value for name, value in body.items() if name not in names}


def _in_messages(change: Callable[[list[Json]], list[Json]]) -> Callable[[Json], Json]:
    return lambda body: (
        body | {"messages": change(body["messages"])} if "messages" in body else body
    )


def _in_calls(change: Callable[[Json], Json]) -> Callable[[Json], Json]:
    def changed(message: Json) -> Json:
        calls = message.get("tool_calls")
        return message | {"tool_calls": list(map(change, calls))} if calls else message

    return _in_messages(lambda messages: list(map(changed, messages)))


def _with_max_completion_tokens(body: Json) -> Json:
    if "messages" not in body:
        return body
    return without("max_tokens")(body) | {"max_completion_tokens": body["max_tokens"]}


def _with_effort(refused: str | None, other: str | None, body: Json) -> Json:
    """Replaces one level of effort, or any. The effort may be a field or a template's argument."""

    def changed(fields: Json) -> Json:
        if "reasoning_effort" not in fields or refused not in (None, fields["reasoning_effort"]):
            return fields
        return (
            fields | {"reasoning_effort": other} if other else without("reasoning_effort")(fields)
        )

    arguments = body.get("chat_template_kwargs")
    return changed(body) | ({"chat_template_kwargs": changed(arguments)} if arguments else {})


def _without_switches(body: Json) -> Json:
    arguments = without("enable_thinking", "thinking")(body.get("chat_template_kwargs", {}))
    rest = without("chat_template_kwargs")(body)
    return rest | {"chat_template_kwargs": arguments} if arguments else rest


def _with_numbered_calls(messages: list[Json]) -> list[Json]:
    """Mistral wants ids of nine letters or digits, and every other API accepts those."""
    numbers, changed = count(1), []
    unanswered: dict[str, deque[str]] = defaultdict(deque)
    for message in messages:
        if calls := message.get("tool_calls"):
            unanswered.clear()
            numbered = [call | {"id": f"call{next(numbers):05}"} for call in calls]
            for call, new in zip(calls, numbered, strict=True):
                unanswered[str(call.get("id"))].append(new["id"])
            message = message | {"tool_calls": numbered}
        elif "tool_call_id" in message:
            waiting = unanswered[message["tool_call_id"]]
            message = message | {"tool_call_id": waiting.popleft() if waiting else "call00000"}
        changed.append(message)
    return changed


def _alternating(messages: list[Json]) -> list[Json]:
    """Strict templates want one system message first, and then user and assistant in turn."""
    changed: list[Json] = []
    for message in messages:
        last = changed[-1]["role"] if changed else "system"
        role = "user" if message["role"] == "system" and last != "system" else message["role"]
        if changed and role == last != "tool" and not changed[-1].get("tool_calls"):
            changed[-1] = joined(changed[-1], message)
            continue
        if (last, role) == ("tool", "user"):
            changed.append({"role": "assistant", "content": "Done."})
        elif (last, role) == ("system", "assistant"):
            changed.append({"role": "user", "content": "Begin."})
        changed.append(message | {"role": role})
    return changed


def joined(first: Json, second: Json) -> Json:
    contents = list(filter(None, (first.get("content"), second.get("content"))))
    merged = first | second | {"role": first["role"]}
    for name in {"reasoning", "reasoning_content", "tool_calls"} & first.keys() & second.keys():
        merged[name] = first[name] + second[name]
    if all(isinstance(content, str) for content in contents):
        return merged | {"content": "\n\n".join(contents)}
    lists = ([{"type": "text", "text": c}] if isinstance(c, str) else c for c in contents)
    return merged | {"content": [part for parts in lists for part in parts]}


WORKAROUNDS = {
    "no stream options": Workaround(
        "stream_options|include_usage|continuous_usage_stats", without("stream_options")
    ),
    "no generation config": Workaround("generation_config", without("generation_config")),
    "max completion tokens": Workaround("max_completion_tokens", _with_max_completion_tokens),
    # With these two, we stop the reply ourselves.
    "no stop": Workaround(r"""['"`]stop['"`]|parameter:? stop\b""", without("stop")),
    "no stop in chats": Workaround(
        STOPS_CUT_REASONING, lambda body: without("stop")(body) if "messages" in body else body
    ),
    "no effort field": Workaround(
        rf"{_UNKNOWN} (parameter|field|request argument).{{0,20}}reasoning_effort",
        partial(_with_effort, None, None),
    ),
    **{
        f"no effort {level}": Workaround(_ABOUT_A_LEVEL, partial(_with_effort, level, other))
        for level, other in _NEAREST_EFFORT.items()
    },
    "no effort": Workaround("effort", partial(_with_effort, None, None), is_lasting=False),
    "no thinking budget": Workaround("thinking_token_budget", without("thinking_token_budget")),
    "no thinking switch": Workaround("chat_template|enable_thinking", _without_switches),
    "reasoning renamed": Workaround(
        "reasoning_content", _in_messages(lambda messages: with_reasoning_as(messages, "reasoning"))
    ),
    "no reasoning": Workaround(r"reasoning(?![_ ]effort)", _in_messages(with_reasoning_as)),
    "signed calls": Workaround(
        "thought.signature", _in_calls(lambda call: {"extra_content": _UNSIGNED} | call)
    ),
    "plain calls": Workaround(
        rf"extra_content|tool_calls.*{_UNKNOWN}|{_UNKNOWN}.*tool_calls",
        _in_calls(lambda call: {name: call[name] for name in _CALL_FIELDS if name in call}),
    ),
    "numbered calls": Workaround(
        r"(call|tool_use|tool_calls\W+\d+)\W?[_ .]ids?\b", _in_messages(_with_numbered_calls)
    ),
    "alternating roles": Workaround(
        r"alternate|role .{0,20}after|expected .{0,20}role|system message"
        r"|(start|begin) with .{0,9}user|first message|successive|consecutive|assistant messages",
        _in_messages(_alternating),
    ),
}
