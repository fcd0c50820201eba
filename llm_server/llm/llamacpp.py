"""llama.cpp's llama-server."""

import math
from contextlib import closing

from llm_server.errors import BackendError
from llm_server.generation import Feature, Generation, Json
from llm_server.llm.base import Deltas, EngineInfo
from llm_server.llm.openai import OpenAIBackend
from llm_server.sampling import ANY, COUNT, FRACTION, INT32, Rule, Rules
from llm_server.wire.failures import EngineRefusal, NoChatTemplate

RULES: Rules = {
    "temperature": Rule(0),
    "top_p": FRACTION,
    "top_k": COUNT,
    "min_p": FRACTION,
    "typical_p": FRACTION,
    "top_n_sigma": ANY,
    "repetition_penalty": Rule(0.01, name="repeat_penalty"),
    "repetition_range": Rule(-1, INT32, "repeat_last_n"),
    "presence_penalty": ANY,
    "frequency_penalty": ANY,
    "mirostat": Rule(0, 2),
    "mirostat_tau": Rule(0),
    "mirostat_eta": Rule(0),
    "dynatemp_range": Rule(0),
    "dynatemp_exponent": Rule(0),
    "xtc_probability": FRACTION,
    "xtc_threshold": FRACTION,
    "dry_multiplier": Rule(0),
    "dry_base": Rule(1),
    "dry_allowed_length": COUNT,
    "dry_penalty_last_n": Rule(-1, INT32),
    "dry_sequence_breakers": ANY,
    "min_keep": COUNT,
    "seed": Rule(0, 2**32 - 2),
    "ignore_eos": ANY,
    "logit_bias": ANY,
    "grammar": ANY,
}


class LlamaCppBackend(OpenAIBackend):
    mode = "llamacpp"
    rules = RULES
    lacks = frozenset({"beams", "echo"})
    max_stop_strings = math.inf
    options = OpenAIBackend.options - {"echo", "suffix"} | {
        "chat_template_kwargs",
        "continue_final_message",
        "add_generation_prompt",
        "json_schema",
    }
    _has_template = True

    def probe(self) -> EngineInfo:
        properties = self.transport.call("/props")  # unlike the model list, this checks the key
        self._has_template = properties.get("chat_template") != ""
        context = int(properties["default_generation_settings"]["n_ctx"]) or None
        models = super().probe().contexts
        slots = int(properties["total_slots"])
        return EngineInfo(
            dict.fromkeys(models, context), slots, dict.fromkeys(models, _lacking(properties))
        )

    def tokenize(self, model: str, text: str) -> list[int]:
        return list(self.transport.call("/tokenize", {"content": text})["tokens"])

    def count_prompt(self, generation: Generation) -> int:
        prompt = generation.memory + generation.prompt
        if generation.messages is not None:
            prompt = self.transport.call("/apply-template", self.request_body(generation))["prompt"]
        body = {"content": prompt, "add_special": True}
        return len(self.transport.call("/tokenize", body)["tokens"])

    def request_body(self, generation: Generation) -> Json:
        if generation.messages is not None and not self._has_template:
            raise NoChatTemplate
        return super().request_body(generation)

    def generate(self, generation: Generation) -> Deltas:
        completion_tokens = offset = 0
        try:
            with closing(super().generate(generation)) as deltas:
                for delta in deltas:
                    if delta.usage and generation.choices > 1:  # reported for each choice alone
                        completion_tokens += delta.usage["completion_tokens"]
                        delta.usage["completion_tokens"] = completion_tokens
                    if delta.logprobs and generation.messages is None:
                        delta.logprobs = _completion_logprobs(delta.logprobs["content"], offset)
                        offset += len(delta.text)
                    yield delta
        except BackendError as error:
            if error.status == 500 and "Jinja Exception" in error.detail:
                # The template raised, which is its way to refuse the client's messages.
                raise EngineRefusal(f"The chat template refused: {error.detail}") from None
            raise


def _lacking(properties: Json) -> frozenset[Feature]:
    has: dict[Feature, object] = {
        "images": properties.get("modalities", {}).get("vision"),
        "tools": properties.get("chat_template_caps", {}).get("supports_tools"),
    }
    return frozenset(feature for feature, answer in has.items() if answer is False)


def _completion_logprobs(entries: list[Json], offset: int) -> Json:
    """llama-server gives chat's shape on both routes."""
    return {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [
            {top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries
        ],
        "text_offset": [offset] * len(entries),
    }
