"""What a request asks for beyond its prompt, length and samplers, in no API's dialect."""

from dataclasses import dataclass, field
from typing import Any, Literal

from llm_server.errors import InvalidRequest
from llm_server.features import Feature

# Clients put these where an effort belongs.
_OFF = ("none", "off", "false", "no", "0", "disabled")
_ON = ("on", "true", "yes", "1", "enabled")


@dataclass(frozen=True, slots=True)
class Tools:
    definitions: list[dict[str, Any]]  # in OpenAI's form
    choice: Literal["auto", "none", "required"] = "auto"
    forced_name: str | None = None  # with `required`, the one tool that must be called
    parallel: bool = True

    def __post_init__(self) -> None:
        # Some engines would answer in prose, and the client would take that for the tool's work.
        if self.forced_name is not None and not self.callable:
            name = self.forced_name[:64]
            message = f"The field tool_choice must name a function in tools, not {name!r}."
            raise InvalidRequest(message, field="tool_choice")
        if self.choice == "required" and not self.definitions:
            raise InvalidRequest("The field tool_choice needs tools.", field="tool_choice")

    @property
    def callable(self) -> list[dict[str, Any]]:
        """The tools to offer an engine that has no `tool_choice`."""
        offered = () if self.choice == "none" else self.definitions
        name = self.forced_name
        return [tool for tool in offered if name in (None, function_of(tool).get("name"))]


def function_tool(
    name: str, description: str | None, schema: object, strict: bool | None = None
) -> dict[str, Any]:
    function: dict[str, Any] = {"name": name} | (
        {"description": description} if description else {}
    )
    function["parameters"] = schema or {"type": "object", "properties": {}}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def function_of(holder: object) -> dict[str, Any]:
    """Returns the `function` of a tool, a call or a choice, whatever a client has put there."""
    function = holder.get("function") if isinstance(holder, dict) else None
    return function if isinstance(function, dict) else {}


@dataclass(frozen=True, slots=True)
class JsonOutput:
    schema: dict[str, Any] | None = None  # None takes any object
    name: str = "reply"
    strict: bool | None = None


@dataclass(frozen=True, slots=True)
class GuidedOutput:
    """A constraint that only vLLM has, in its own fields."""

    feature: Literal["regex", "choice", "structured_outputs"]
    fields: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Thinking:
    enabled: bool | None = None  # None leaves it to the model
    effort: str | None = None
    budget: int | None = None  # in tokens; an engine that has none is given an effort instead
    needs_budget: bool = False  # The client has asked for that very limit.
    is_shown: bool = True

    @classmethod
    def of(
        cls, enabled: bool | None = None, effort: str | None = None, budget: int | None = None
    ) -> "Thinking":
        effort = effort.lower() if effort else None
        if enabled is False or effort in _OFF:
            return cls(False)
        if effort in _ON:
            enabled, effort = True, None
        return cls(enabled, effort, budget if budget and budget > 0 else None)

    @property
    def is_set(self) -> bool:
        return (self.enabled, self.effort, self.budget) != (None, None, None)


@dataclass(slots=True)
class Options:
    tools: Tools | None = None
    output: JsonOutput | GuidedOutput | None = None
    thinking: Thinking = Thinking()
    template_arguments: dict[str, Any] = field(default_factory=dict)
    prefill: bool = False  # the last message is the start of the reply
    opens_reply: bool = True  # the template ends by opening the assistant's turn
    suffix: str = ""
    logprobs: int | None = None  # how many alternatives to list for each token
    echo: bool = False
    echo_only: bool = False  # no token is added to the echoed prompt
    allowed_token_ids: list[int] | None = None
    beam_search: bool = False

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        return self.tools.definitions if self.tools else []

    def features(self) -> set[Feature]:
        choice = self.tools.choice if self.tools and self.tools.definitions else "none"
        needed: dict[Feature, object] = {
            "tools": choice != "none",
            "forced_tool": choice == "required",
            "template_options": self.template_arguments or not (self.opens_reply or self.prefill),
            "thinking_budget": self.thinking.needs_budget,
            "prefill": self.prefill,
            "suffix": self.suffix,
            "logprobs": self.logprobs is not None,
            "echo": self.echo and self.logprobs is not None,  # a plain echo is ours to do
            "allowed_token_ids": self.allowed_token_ids,
            "beams": self.beam_search,
        }
        if output := self.output:
            needed[output.feature if isinstance(output, GuidedOutput) else "schema"] = True
        return {feature for feature, is_needed in needed.items() if is_needed}
