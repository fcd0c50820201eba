"""`transformers serve`. It accepts most of OpenAI's fields, and ignores many of them."""

from llm_server.generation import Generation, Json
from llm_server.llm.listing import is_llama_swap
from llm_server.llm.openai import OpenAIBackend
from llm_server.sampling import Rules

RULES: Rules = {name: it for name, it in OpenAIBackend.rules.items() if name != "presence_penalty"}


class TransformersBackend(OpenAIBackend):
    mode = "transformers"
    rules = RULES
    owned_by = ""  # it names each model's publisher
    default_slots = 1
    supports = frozenset({"tools", "images", "audio", "video", "template_options"})
    options = frozenset({"tools", "chat_template_kwargs"})

    def recognises(self, listed: list[Json] | None) -> bool:
        """It tells of each model whether it is loaded, and has a health route."""
        if not listed or is_llama_swap(listed):
            return False
        states = (it.get("status") for it in listed)
        tells = all(it in ({"value": "loaded"}, {"value": "unloaded"}) for it in states)
        return tells and self.transport.call_if_there("/health") == {"status": "ok"}

    def needs_do_sample(self, generation: Generation) -> bool:
        """Most models' own config leaves sampling off, and then the temperature has no effect."""
        return self.settings.do_sample or generation.samplers.get("temperature", 0) > 0

    def request_body(self, generation: Generation) -> Json:
        body = super().request_body(generation)
        if generation.options.get("tool_choice") == "none":
            body.pop("tools", None)
        return body
