"""TabbyAPI, the server of ExLlama."""

import math

from llm_server.errors import BackendError
from llm_server.features import Feature
from llm_server.generation import Generation, Json
from llm_server.llm.base import EngineInfo
from llm_server.llm.chat_form import (
    ChatForm,
    described,
)
from llm_server.llm.openai import OpenAIBackend
from llm_server.sampling import COUNT, Rule, Rules, usual
from llm_server.wire.failures import NoChatTemplate

RULES: Rules = {
    **usual("top_p", "top_k", "min_p", "top_a", "tfs", "repetition_penalty", "mirostat_tau"),
    **usual("mirostat_eta", "xtc_probability", "xtc_threshold", "dry_multiplier", "dry_base"),
    **usual("dry_allowed_length", "dry_sequence_breakers", "min_tokens", "add_bos_token"),
    **usual("logit_bias", "banned_strings"),
    "temperature": Rule(0, 10),
    "typical_p": Rule(0.01, 1, "typical"),
    "repetition_range": Rule(-1, COUNT.high),
    "presence_penalty": Rule(0),
    "frequency_penalty": Rule(0),
    "mirostat": Rule(0, 2, "mirostat_mode"),
    "dry_penalty_last_n": Rule(0, COUNT.high, "dry_range"),
    "ignore_eos": Rule(name="ban_eos_token"),
    "grammar": Rule(name="grammar_string"),
}
_OPENING_TOKENS = 8  # of the assistant's turn, which its count of a chat leaves out


class TabbyAPIBackend(OpenAIBackend):
    mode = "tabbyapi"
    rules = RULES
    default_slots = 1
    supports = OpenAIBackend.supports - {"forced_tool", "audio", "echo", "suffix"}
    supports |= {"grammar", "prefill", "template_options"}
    max_stop_strings = math.inf
    chat_form = ChatForm(has_template_switch=True, has_effort_field=False, mend_tool=described)
    _has_template = True

    def probe(self) -> EngineInfo:
        """The list may hold every model folder, but only the loaded model ever answers."""
        loaded = self.transport.call_if_there("/v1/model") or {}
        own = loaded.get("parameters") or {}
        properties = self.transport.call_if_there("/props") or {}
        names = [str(loaded["id"])] if loaded else [model["id"] for model in self.list_models()]
        if len(names) > 1 and not self.settings.model:
            raise BackendError("does not say which of its models is loaded, so `model` must")
        self._has_template = properties.get("chat_template") != ""
        defaults = properties.get("default_generation_settings", {})
        context = own.get("max_seq_len") or defaults.get("n_ctx")
        slots = own.get("max_batch_size") or properties.get("total_slots")
        unsupported = frozenset[Feature](["images"] if own.get("use_vision") is False else [])
        contexts = dict.fromkeys(names, context and int(context))
        return EngineInfo(contexts, slots and int(slots), dict.fromkeys(names, unsupported))

    def tokenize(self, model: str, text: str) -> list[int] | None:
        return self._tokens(text, add_bos_token=False)

    def count_prompt(self, generation: Generation) -> int | None:
        if generation.messages is None:
            tokens = self._tokens(generation.memory + generation.prompt)
            return None if tokens is None else len(tokens)
        if not self._has_template:
            raise NoChatTemplate
        tokens = None if generation.options.offered_tools else self._tokens(generation.messages)
        return None if tokens is None else len(tokens) + _OPENING_TOKENS

    def _tokens(self, text: object, **options: bool) -> list[int] | None:
        answer = self.transport.call_if_there("/v1/token/encode", {"text": text, **options})
        return answer and list(answer["tokens"])

    def request_body(self, generation: Generation) -> Json:
        if generation.messages is not None and not self._has_template:
            raise NoChatTemplate
        body = super().request_body(generation)
        if body.get("response_format") == {"type": "json_object"}:
            body["response_format"] = {"type": "json"}
        return body
