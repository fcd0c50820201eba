"""`transformers serve` 5.27: the least forgiving of the OpenAI-compatible servers."""

from dataclasses import dataclass, replace

from tests.support.engine import tokenizer
from tests.support.engine.flavours import compatible
from tests.support.engine.flavours.base import (
    Refusal,
    as_list,
    given,
    has_lone_surrogate,
    is_number,
)
from tests.support.engine.flavours.compatible import Compatible, is_chat, stream_option
from tests.support.engine.generation import Job

SHARED_FIELDS = {
    *("model", "max_tokens", "temperature", "top_p", "seed", "stop", "n", "user"),
    *("frequency_penalty", "presence_penalty", "logit_bias", "logprobs"),
    *("stream", "stream_options", "generation_config"),
}
COMPLETION_FIELDS = SHARED_FIELDS | {"prompt", "best_of", "echo", "suffix"}
CHAT_FIELDS = SHARED_FIELDS | {
    *("messages", "max_completion_tokens", "top_logprobs", "response_format", "reasoning_effort"),
    *("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call"),
    *("metadata", "modalities", "prediction", "service_tier", "store", "chat_template_kwargs"),
}


class Transformers(Compatible):
    sends_done = False

    @dataclass
    class Quirks:
        reads_tools: bool = True  # else its template leaves them out, as SmolLM2's does

    def reported_model(self):
        return f"{self.engine.model}@main"

    def models(self):
        model = {"owned_by": "publisher", "id": self.engine.model, "object": "model", "created": 0}
        return {"object": "list", "data": [model | {"status": {"value": "loaded"}}]}

    def fail_stream(self, connection, status, message):
        connection.send_chunk(compatible.sse({"error": message}))
        connection.end_stream()

    def parse(self, request):
        body = self._read(request)
        self._check_fields(body)
        prompt = self._prompt(body, is_chat(request))
        prompt = self.engine.quirks.reads_tools * str(body.get("tools", "")) + prompt
        size, context = tokenizer.count(prompt), self.engine.context
        if size >= context:
            message = (
                f"The prompt has {size} tokens, but the model takes at most {context}, "
                "prompt and answer (`--max-model-len`)."
            )
            raise self.refusal(400, message)
        limit = body.get("max_completion_tokens", body.get("max_tokens", 1024))
        if limit < 1:
            raise self.refusal(400, f"`max_new_tokens` must be greater than 0, but is {limit}.")
        stream, stops = bool(body.get("stream")), as_list(body.get("stop"))
        return Job([prompt], size, limit, stream, stops, keeps_stop_text=True)

    def events(self, generation):
        chat = is_chat(generation.request)

        def event(step, **end):
            content = {"delta": compatible.delta_of(step)} if chat else {"text": step.text}
            return {"choices": [{"index": 0, **content, **end}]}

        if chat:
            yield {"choices": [{"delta": {"role": "assistant"}, "index": 0}]}
        for step in generation.steps():
            if step.is_token:
                yield event(step)
            if step.finish_reason:
                end = replace(step, text="", delta=None, is_token=False)
                yield event(end, finish_reason=step.finish_reason)
        if stream_option(generation, "include_usage"):
            yield {"choices": [], "usage": generation.usage()}

    def whole(self, generation, choices):
        [steps] = choices
        choice = {"finish_reason": steps[-1].finish_reason, "index": 0}
        if is_chat(generation.request):
            choice["message"] = compatible.message_of(steps)
        else:
            choice["text"] = compatible.text_of(steps)
        return {"choices": [choice], "usage": generation.usage()}

    def _read(self, request):
        is_json = request.headers.get("content-type", "").startswith("application/json")
        if not is_json or not isinstance(body := request.body, dict):
            problem = {"type": "json_invalid", "loc": ["body"], "msg": "JSON decode error"}
            raise Refusal(422, {"detail": [problem]})
        if unknown := set(body) - (CHAT_FIELDS if is_chat(request) else COMPLETION_FIELDS):
            raise self.refusal(422, f"Unexpected fields in the request: {unknown}")
        return given(body)

    def _check_fields(self, body):
        model = self.engine.model
        if body.get("model", model) != model:
            raise self.refusal(400, f"Server is pinned to '{model}'; requested '{body['model']}'.")
        if body.get("stop") == []:
            message = "Stop string preprocessing was unable to identify tokens matching them."
            raise self.refusal(400, message)
        if not is_number(temperature := body.get("temperature", 1)):
            raise self.refusal(400, f"could not convert string to float: {temperature!r}")
        if not -(2**63) <= body.get("seed", 0) < 2**64:
            raise self.refusal(400, "Overflow when unpacking long long")
        biases = body.get("logit_bias", {}).values()
        if "messages" in body and not all(isinstance(bias, float) for bias in biases):
            raise self.refusal(400, "`sequence_bias` has to be a dict with floats as values.")

    def _prompt(self, body, chat):
        if chat and not body.get("messages"):
            raise self.refusal(400, compatible.NO_MESSAGES)
        prompt = self.chat_prompt(body["messages"]) if chat else body.get("prompt", "")
        if not isinstance(prompt, str):
            raise self.refusal(400, "prompt must be a string.")
        if not prompt or has_lone_surrogate(prompt):
            raise Refusal(500, "Internal Server Error")
        return prompt
