"""What vLLM and SGLang have in common: their tokenizer route, and options for the chat template."""

from llm_server.generation import Generation, Json
from llm_server.llm.openai import OpenAIBackend
from llm_server.text.openai_options import option_fields

_TEMPLATE_FIELDS = (
    "tools",
    "chat_template_kwargs",
    "continue_final_message",
    "add_generation_prompt",
)


class VLLMLikeBackend(OpenAIBackend):
    names_stop = True

    def tokenize(self, model: str, text: str) -> list[int] | None:
        return self._tokens({"model": model, "prompt": text, "add_special_tokens": False})

    def count_prompt(self, generation: Generation) -> int | None:
        if generation.messages is None:
            body: Json = {"prompt": generation.memory + generation.prompt}
        else:
            body = {k: v for k, v in option_fields(generation).items() if k in _TEMPLATE_FIELDS}
            body["messages"] = generation.messages
        tokens = self._tokens({"model": generation.model, **body})
        return None if tokens is None else len(tokens)

    def _tokens(self, body: Json) -> list[int] | None:
        answer = self.transport.call_if_there("/tokenize", body)
        return None if answer is None else list(answer["tokens"])

    def request_body(self, generation: Generation) -> Json:
        body = super().request_body(generation)
        if generation.cache_salt:
            body["cache_salt"] = generation.cache_salt
        if body.get("top_k") == 0:
            body["top_k"] = -1  # "off" in every release; 0 only in recent ones
        if "min_tokens" in body:
            body["min_tokens"] = min(body["min_tokens"], generation.max_tokens)
        return body
