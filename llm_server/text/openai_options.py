"""Options under OpenAI's and vLLM's field names.

Clients send these fields, most engines take them, and they are the form in which options reach a
lender and the log.
"""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from llm_server.errors import InvalidRequest
from llm_server.generation import Generation, Json
from llm_server.generation_options import GuidedOutput, JsonOutput, Thinking, Tools, function_of
from llm_server.sampling import FAIL_FAST, FEW, Whole, Wholes, named

MAX_LOGPROBS = 20
_THINKING_FIELDS = frozenset({"reasoning", "reasoning_effort", "enable_thinking"})
_THINKING_FIELDS |= {"include_reasoning", "thinking_token_budget"}
# Through these, some vLLM releases would let a client replace the template or stall the engine.
_UNSAFE_TEMPLATE_ARGUMENTS = ("chat_template", "tokenize")


class OutputFields(BaseModel):
    use_beam_search: bool = False
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], FAIL_FAST, FEW] | None = None
    response_format: Json | None = None
    structured_outputs: Json | None = None
    json_schema: Json | None = named("json_schema", "guided_json")
    allowed_token_ids: Wholes | None = Field(None, max_length=1024)  # all that vLLM has room for

    def set_options(self, generation: Generation) -> None:
        options = generation.options
        options.beam_search = self.use_beam_search
        options.allowed_token_ids = self.allowed_token_ids
        guided = {"regex": self.guided_regex, "choice": self.guided_choice}  # vLLM's older names
        guided |= self.structured_outputs or {}
        guided = {name: value for name, value in guided.items() if value}
        if guided.keys() == {"grammar"}:
            generation.samplers["grammar"] = guided.pop("grammar")
        schema = self.json_schema or (guided.pop("json") if guided.keys() == {"json"} else None)
        formats: list[JsonOutput | GuidedOutput] = [*_guided(guided)]
        formats += [JsonOutput(schema)] if isinstance(schema, dict) else []
        # A plain `json_object` adds nothing to a schema.
        output = _format(self.response_format or {})
        if output and not (schema and output == JsonOutput()):
            formats.append(output)
        if len(formats) > 1:
            message = "A reply can have only one output format."
            raise InvalidRequest(message, field="response_format")
        options.output = formats[0] if formats else None


def _guided(constraints: Json) -> list[GuidedOutput]:
    fields = {"structured_outputs": constraints}
    match list(constraints):
        case []:
            return []
        case ["regex" | "choice" as feature]:
            return [GuidedOutput("regex" if feature == "regex" else "choice", fields)]
    return [GuidedOutput("structured_outputs", fields)]


def _format(response_format: Json) -> JsonOutput | GuidedOutput | None:
    match response_format:
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)} as about}:
            strict = about.get("strict")
            return JsonOutput(schema, str(about.get("name") or "reply"), strict and bool(strict))
        case {"type": "json_object" | "json_schema", "schema": dict(schema)}:  # llama.cpp's form
            return JsonOutput(schema)
        case {"type": "json_object"}:
            return JsonOutput()
        case {"type": kind} if kind != "text":
            return GuidedOutput("structured_outputs", {"response_format": response_format})
    return None


SWITCHES = ("enable_thinking", "thinking")  # among a template's arguments
TemplateArguments = Annotated[dict[str, bool | int | float | str | None], FEW]


class ReasoningFields(BaseModel):
    """OpenRouter's `reasoning`, and the `thinking` of Anthropic, DeepSeek and others."""

    type: str | None = None
    enabled: bool | None = None
    effort: str | None = None
    max_tokens: Whole | None = named("max_tokens", "budget_tokens")
    exclude: bool | None = None

    def thinking(self, effort: str | None = None) -> Thinking:
        enabled = self.type != "disabled" if self.type else self.enabled
        return Thinking.of(enabled, effort or self.effort, self.max_tokens)


def thinking_in(arguments: Json, told: Thinking) -> Thinking:
    """Takes the switches for thinking out of a template's arguments. They beat what was `told`."""
    switches = [arguments.pop(name, None) for name in SWITCHES]
    given = (Thinking.of(True, str(switch)) for switch in switches if switch is not None)
    enabled = next(given, told).enabled
    effort = arguments.pop("reasoning_effort", None) or told.effort
    return Thinking.of(enabled, str(effort) if effort else None, told.budget)


class ChatOptionFields(OutputFields):
    tools: Annotated[list[Json], FAIL_FAST] | None = None
    tool_choice: Literal["", "auto", "none", "required", "any"] | Json | None = None
    parallel_tool_calls: bool = True
    logprobs: bool | Whole = False
    top_logprobs: Whole | None = None
    reasoning_effort: str | None = None
    reasoning: ReasoningFields | bool | str | None = named("reasoning", "thinking")
    enable_thinking: bool | str | None = named("enable_thinking", "think")
    include_reasoning: bool = True
    thinking_token_budget: Whole | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    chat_template_kwargs: TemplateArguments | None = None

    def set_options(self, generation: Generation) -> None:
        super().set_options(generation)
        options, arguments = generation.options, dict(self.chat_template_kwargs or {})
        options.tools = self._tools(self.tools or []) if self.tools or self.tool_choice else None
        options.prefill = self.continue_final_message
        options.opens_reply = self.add_generation_prompt
        if self.logprobs:
            count = self.top_logprobs or (0 if self.logprobs is True else self.logprobs)
            options.logprobs = min(max(count, 0), MAX_LOGPROBS)
        if arguments or not self.model_fields_set.isdisjoint(_THINKING_FIELDS):
            options.thinking = self._thinking(arguments)
        for name in _UNSAFE_TEMPLATE_ARGUMENTS:
            arguments.pop(name, None)
        options.template_arguments = arguments

    def _thinking(self, arguments: Json) -> Thinking:
        told = self.reasoning
        if not isinstance(told, ReasoningFields):
            is_effort = isinstance(told, str)
            told = ReasoningFields.model_validate({"effort" if is_effort else "enabled": told})
        if self.enable_thinking is not None:
            switch = Thinking.of(True, str(self.enable_thinking))
            told.enabled, told.effort = switch.enabled, told.effort or switch.effort
        thinking = thinking_in(arguments, told.thinking(self.reasoning_effort))
        if self.thinking_token_budget is not None and thinking.enabled is not False:
            thinking = replace(thinking, budget=self.thinking_token_budget, needs_budget=True)
        return replace(thinking, is_shown=self.include_reasoning and not told.exclude)

    def _tools(self, definitions: list[Json]) -> Tools:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, dict):
            return Tools(definitions, "required", str(function_of(choice).get("name")), parallel)
        choice = "required" if choice == "any" else choice or "auto"
        return Tools(definitions, choice, None, parallel)


class CompletionOptionFields(OutputFields):
    logprobs: Annotated[bool, Field(strict=True)] | Whole = False
    echo: bool = False
    suffix: str = ""

    def set_options(self, generation: Generation) -> None:
        super().set_options(generation)
        generation.options.echo, generation.options.suffix = self.echo, self.suffix
        if self.logprobs is not False and self.logprobs >= 0:
            generation.options.logprobs = min(int(self.logprobs), MAX_LOGPROBS)


def option_fields(generation: Generation) -> Json:
    """Returns the fields of the options that are set. Not every engine takes the defaults."""
    options, thinking = generation.options, generation.options.thinking
    switch = {} if thinking.enabled is None else {"enable_thinking": thinking.enabled}
    fields: Json = {
        "chat_template_kwargs": options.template_arguments | switch,
        "reasoning_effort": thinking.effort,
        "continue_final_message": options.prefill,
        "suffix": options.suffix,
        "echo": options.echo,
        "allowed_token_ids": options.allowed_token_ids,
        "use_beam_search": options.beam_search,
    }
    fields = {name: value for name, value in fields.items() if value}
    if options.prefill or not options.opens_reply:
        fields["add_generation_prompt"] = False
    if thinking.needs_budget:
        fields["thinking_token_budget"] = thinking.budget
    elif thinking.budget:
        fields["reasoning"] = {"max_tokens": thinking.budget}
    if options.logprobs is not None and generation.messages is None:
        fields["logprobs"] = options.logprobs
    elif options.logprobs is not None:
        fields |= {"logprobs": True, "top_logprobs": options.logprobs}
    return fields | _tool_fields(options.tools) | _output_fields(options.output)


def _tool_fields(tools: Tools | None) -> Json:
    if not (tools and tools.definitions):
        return {}
    fields: Json = {"tools": tools.definitions}
    if tools.forced_name:
        fields["tool_choice"] = {"type": "function", "function": {"name": tools.forced_name}}
    elif tools.choice != "auto":
        fields["tool_choice"] = tools.choice
    return fields if tools.parallel else fields | {"parallel_tool_calls": False}


def _output_fields(output: JsonOutput | GuidedOutput | None) -> Json:
    if not isinstance(output, JsonOutput):
        return output.fields if output else {}
    if output.schema is None:
        return {"response_format": {"type": "json_object"}}
    strict = {} if output.strict is None else {"strict": output.strict}
    about = {"name": output.name, "schema": output.schema, **strict}
    return {"response_format": {"type": "json_schema", "json_schema": about}}
