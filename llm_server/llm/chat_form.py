"""How an engine takes thinking, a history and tools. Each engine's class has one ChatForm.

Every change depends only on the message or tool that it changes, so a chat that grows keeps its
cached prefix.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llm_server.generation import Generation, Json
from llm_server.generation_options import Thinking, function_of
from llm_server.messages import Message, content_text

_EFFORT_BY_BUDGET = ((2048, "low"), (12_288, "medium"))
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SUBSCHEMAS = ("items", "prefixItems", "anyOf", "oneOf", "allOf", "not")
_BOUNDS = ("minLength", "maxLength", "minItems", "maxItems")
_MAX_REPETITIONS = 1000  # llama.cpp refuses a grammar at 2,000
# What llama.cpp turns into a grammar: both anchors, and no class such as \\d or lookahead.
_PLAIN_PATTERN = re.compile(r"\^(?!.*(\\[A-Za-z/-]|\(\?|[*+}]\?|\d{4}\})).*\$")


@dataclass(frozen=True)
class ChatForm:
    has_template_switch: bool = False  # Its template's arguments switch thinking on and off.
    has_effort_field: bool = True  # Otherwise the effort is one of the template's arguments.
    budget_field: str = ""
    reasoning_fields: tuple[str, ...] = ("reasoning_content",)  # in a history's messages
    resumes_reasoning: bool = False  # It goes on inside a last message that has only reasoning.
    mislabels_prefill: bool = False  # With thinking on, it calls the rest of an answer reasoning.
    mend_tool: Callable[[Json], Json] | None = None  # It is given each tool's `function`.

    def apply(self, body: Json, generation: Generation) -> None:
        """Rewrites a chat's body, which has the fields of `option_fields`."""
        options, messages = generation.options, generation.messages or []
        for name in (
            "reasoning",
            "reasoning_effort",
            "thinking_token_budget",
            "chat_template_kwargs",
        ):
            body.pop(name, None)
        body |= self._thinking_fields(options.thinking, generation.max_tokens)
        arguments = options.template_arguments | body.pop("chat_template_kwargs", {})
        if self.mislabels_prefill and options.prefill and content_text(messages[-1]):
            arguments |= _switches(False)
        body |= {"chat_template_kwargs": arguments} if arguments else {}
        if self.reasoning_fields != ("reasoning_content",):
            body["messages"] = with_reasoning_as(messages, *self.reasoning_fields)
        if self.mend_tool and "tools" in body:
            body["tools"] = self.tools(body["tools"])

    def tools(self, tools: list[Json]) -> list[Json]:
        mend = self.mend_tool
        return [tool | {"function": mend(function_of(tool))} for tool in tools] if mend else tools

    def _thinking_fields(self, thinking: Thinking, max_tokens: int) -> Json:
        fields: Json = {}
        effort = "none" if thinking.enabled is False else thinking.effort
        if thinking.budget is not None and not self.budget_field:
            effort = effort or effort_of(thinking.budget)
        elif thinking.budget is not None and (
            thinking.needs_budget or thinking.budget < max_tokens
        ):
            fields[self.budget_field] = thinking.budget
        enabled = True if thinking.enabled is None and effort else thinking.enabled
        arguments = _switches(enabled) if self.has_template_switch and enabled is not None else {}
        if effort and self.has_effort_field:
            fields["reasoning_effort"] = effort
        elif effort and enabled:
            arguments["reasoning_effort"] = effort
        return fields | {"chat_template_kwargs": arguments}


def effort_of(budget: int) -> str:
    return next((effort for most, effort in _EFFORT_BY_BUDGET if budget <= most), "high")


def _switches(enabled: bool) -> Json:
    """Qwen's templates read the first name, and DeepSeek's the second."""
    return {"enable_thinking": enabled, "thinking": enabled}


def with_reasoning_as(messages: list[Any], *names: str) -> list[Any]:
    """Puts each message's reasoning under these names. With none, it is left out."""

    def renamed(message: Json) -> Json:
        thought = message.get("reasoning_content") or message.get("reasoning")
        rest = {name: value for name, value in message.items() if not name.startswith("reasoning")}
        return rest | dict.fromkeys(names, thought) if thought else message

    return [
        renamed(it) if "reasoning_content" in it or "reasoning" in it else it for it in messages
    ]


def with_think_tags(message: Message) -> Message:
    thought = message.get("reasoning_content") or ""
    content = f"<think>\n{thought.strip()}\n</think>\n\n{content_text(message)}"
    return Message(role=message["role"], content=content)


def described(function: Json) -> Json:
    """For an engine that requires a description and parameters."""
    usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return usual | {name: value for name, value in function.items() if value is not None}


def without_boolean_schemas(function: Json) -> Json:
    return _with_parameters(function, lambda schema: schema)


def fit_for_grammar(function: Json) -> Json:
    """Moves the constraints that llama.cpp's grammars cannot hold into the description."""

    def simplified(schema: Json) -> Json:
        bounds = (name for name in _BOUNDS if isinstance(schema.get(name), int))
        moved = [name for name in bounds if schema[name] > _MAX_REPETITIONS]
        if not _PLAIN_PATTERN.fullmatch(str(schema.get("pattern", "^$"))):
            moved.append("pattern")
        if notes := ", ".join(f"{name}: {schema.pop(name)}" for name in moved):
            schema["description"] = f"{schema.get('description', '')} ({notes})".lstrip()
        return schema

    return _with_parameters(function, simplified)


def _with_parameters(function: Json, change: Callable[[Json], Json]) -> Json:
    def changed(schema: Any) -> Any:
        if isinstance(schema, list):
            return [changed(item) for item in schema if item is not False]
        if not isinstance(schema, dict):
            return {} if schema is True else schema
        inner = {name: changed(schema[name]) for name in _SUBSCHEMAS if name in schema}
        for name in _SCHEMA_MAPS:
            if isinstance(named := schema.get(name), dict):
                inner[name] = {key: changed(sub) for key, sub in named.items() if sub is not False}
        return change(schema | inner)

    return function | {"parameters": changed(function.get("parameters") or {"type": "object"})}
