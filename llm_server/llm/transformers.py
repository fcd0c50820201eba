"""`transformers serve`. It accepts most of OpenAI's fields, and ignores many of them."""

from llm_server.features import Feature, Unsupported
from llm_server.generation import Generation, Json
from llm_server.generation_options import function_tool
from llm_server.llm.base import Deltas
from llm_server.llm.chat_form import (
    ChatForm,
)
from llm_server.llm.listing import is_llama_swap
from llm_server.llm.openai import OpenAIBackend
from llm_server.llm.workarounds import without
from llm_server.sampling import Rules

RULES: Rules = without("presence_penalty")(dict(OpenAIBackend.rules))

_GREETING = {"role": "user", "content": "Hi"}
_BLACK_SQUARE = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQAAAACCEkxzAAAA"
    "D0lEQVR42mNgGAWjgHwAAAJAAAHgTR1EAAAAAElFTkSuQmCC"
)
_IMAGE = {"type": "image_url", "image_url": {"url": _BLACK_SQUARE}}
_SAMPLES: dict[Feature, Json] = {
    "tools": {"tools": [function_tool("wait", "Waits a moment.", None)]},
    "images": {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}, _IMAGE]}]},
}


class TransformersBackend(OpenAIBackend):
    mode = "transformers"
    rules = RULES
    owned_by = ""  # it names each model's publisher
    default_slots = 1
    supports = frozenset({"tools", "images", "template_options"})
    chat_form = ChatForm(has_template_switch=True, has_effort_field=False)
    _honoured: frozenset[tuple[str, Feature]] = frozenset()  # with the name of each model

    def generate(self, generation: Generation) -> Deltas:
        """The engine drops tools and images that a model cannot read, so each is tried once
        first."""
        for feature in generation.features() & _SAMPLES.keys():
            if (model := generation.model, feature) not in self._honoured:
                if self._count(model, _SAMPLES[feature]) <= self._count(model, {}):
                    raise Unsupported([feature])
                self._honoured |= {(model, feature)}
        yield from super().generate(generation)

    def _count(self, model: str, fields: Json) -> int:
        body = {"model": model, "messages": [_GREETING], "max_tokens": 1, "stream": False} | fields
        return int(self.transport.call("/v1/chat/completions", body)["usage"]["prompt_tokens"])

    def recognises(self, listed: list[Json] | None) -> bool:
        """This engine says of each model whether it is loaded, and has a health route."""
        if not listed or is_llama_swap(listed):
            return False
        states = (model.get("status") for model in listed)
        tells = all(state in ({"value": "loaded"}, {"value": "unloaded"}) for state in states)
        return tells and self.transport.call_if_there("/health") == {"status": "ok"}

    def needs_do_sample(self, generation: Generation) -> bool:
        """Most models' own config leaves sampling off, and then the temperature has no effect."""
        return self.settings.do_sample or generation.samplers.get("temperature", 0) > 0

    def request_body(self, generation: Generation) -> Json:
        body = without("tool_choice", "parallel_tool_calls")(super().request_body(generation))
        return body if "tools" in generation.features() else without("tools")(body)
