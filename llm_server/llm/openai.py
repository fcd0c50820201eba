"""Any server that speaks OpenAI's API. Only standard fields are sent: some refuse all others."""

from typing import Any, ClassVar

from llm_server.generation import Delta, Feature, Generation, Json
from llm_server.llm.base import Deltas, EngineInfo, LLMBackend
from llm_server.sampling import ANY, INT64, Rule, Rules, translate
from llm_server.wire.framing import sse_events

_EXTRA_DELTA_FIELDS = ("tool_calls", "reasoning", "reasoning_content", "refusal")

RULES: Rules = {
    "temperature": Rule(0, 2),
    "top_p": Rule(1e-6, 1),
    "presence_penalty": Rule(-2, 2),
    "frequency_penalty": Rule(-2, 2),
    "seed": Rule(0, INT64),
    "logit_bias": ANY,
}


class OpenAIBackend(LLMBackend):
    mode = "openai"
    rules = RULES
    lacks: ClassVar[frozenset[Feature]] = frozenset({"grammar"})
    max_stop_strings: ClassVar[float] = 4
    stream_options: ClassVar[Json] = {"include_usage": True}
    options: ClassVar[frozenset[str]] = frozenset(
        {"tools", "tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort"}
        | {"logprobs", "top_logprobs", "echo", "suffix"}
    )

    def probe(self) -> EngineInfo:
        listed = self.transport.call("/v1/models")["data"]
        return EngineInfo({str(model["id"]): _context_size(model) for model in listed})

    def enforces(self, stop: tuple[str, ...]) -> bool:
        # All or none: an engine that stopped at one could leave us the first half of another.
        return len(stop) <= self.max_stop_strings

    def can_continue(self, generation: Generation) -> bool:
        return generation.messages is None or "continue_final_message" in self.options

    def generate(self, generation: Generation) -> Deltas:
        with self.transport.stream(self.route(generation), self.request_body(generation)) as chunks:
            for event in sse_events(chunks):
                if error := event.get("error"):
                    code = error.get("code") if isinstance(error, dict) else None
                    raise self.transport.failure(code if isinstance(code, int) else 500, error)
                usage = event.get("usage")
                if choices := event.get("choices"):
                    for choice in choices:
                        yield delta_of(choice, usage)
                elif usage:
                    yield Delta("", usage=usage)

    def route(self, generation: Generation) -> str:
        return "/v1/completions" if generation.messages is None else "/v1/chat/completions"

    def request_body(self, generation: Generation) -> Json:
        body = translate(generation.samplers, self.rules)
        body["model"] = generation.model
        body["max_tokens"] = generation.max_tokens
        # Even for a blocking client: only a stream can be watched, cancelled and continued.
        body["stream"] = True
        body["stream_options"] = self.stream_options
        if generation.messages is None:
            body["prompt"] = generation.batch or generation.memory + generation.prompt
        else:
            body["messages"] = generation.messages
        if self.settings.do_sample:
            body["generation_config"] = '{"do_sample": true}'
        if generation.n > 1:
            body["n"] = generation.n
        if generation.stop and self.enforces(generation.stop):
            body["stop"] = generation.stop
        for name in generation.options.keys() & self.options:
            body[name] = generation.options[name]
        return body


def delta_of(choice: Json, usage: Json | None) -> Delta:
    extra = None
    if (message := choice.get("delta") or choice.get("message")) is None:
        text = choice.get("text")
    else:
        text = message.get("content")
        if len(message) > 1 or text is None:
            extra = {name: message[name] for name in _EXTRA_DELTA_FIELDS if message.get(name)}
    reason = choice.get("finish_reason")
    return Delta(
        text or "",
        choice.get("index") or 0,
        extra,
        choice.get("logprobs"),
        reason,
        usage,
        reason and choice.get("stop_reason"),  # vLLM's; it may also be a token's id
    )


def _context_size(model: Any) -> int | None:
    size = model.get("max_model_len") or model.get("context_length")
    return int(size) if size else None
