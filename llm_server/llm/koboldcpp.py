"""KoboldCpp. Its OpenAI routes take its own samplers' names too.

It never refuses a long prompt but cuts its start, so a prompt must have been counted and fitted.
"""

from typing import Any

from llm_server.generation import Generation, Json
from llm_server.llm.base import EngineInfo
from llm_server.llm.chat_form import (
    ChatForm,
)
from llm_server.llm.openai import OpenAIBackend
from llm_server.llm.workarounds import without
from llm_server.sampling import INT32, Rule, Rules, usual
from llm_server.text.prompts import flattened

RULES: Rules = {
    **usual("temperature", "top_p", "top_k", "min_p", "top_a", "tfs", "presence_penalty"),
    **usual("mirostat_tau", "mirostat_eta", "dynatemp_range"),
    **usual("dynatemp_exponent", "xtc_probability", "xtc_threshold", "dry_multiplier", "dry_base"),
    **usual("dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers", "negative_prompt"),
    **usual("seed", "logit_bias", "banned_strings", "grammar"),
    "typical_p": Rule(0, 1, "typical"),
    "top_n_sigma": Rule(0, name="nsigma"),
    "repetition_penalty": Rule(1),
    "repetition_range": Rule(0, INT32, "rep_pen_range"),
    "mirostat": Rule(0, 2, "mirostat_mode"),
    "guidance_scale": Rule(0),
    "ignore_eos": Rule(name="ban_eos_token"),
}


class KoboldCppBackend(OpenAIBackend):
    mode = "koboldcpp"
    rules = RULES
    supports = frozenset(
        {"tools", "forced_tool", "images", "schema", "grammar", "logprobs", "prefill"}
    )
    max_stop_strings = 0  # It would trim the stop string, and call that end `length`.
    chat_form = ChatForm(has_template_switch=True)

    def probe(self) -> EngineInfo:
        names = [model["id"] for model in self.list_models()]
        context = self.transport.call_if_there("/api/extra/true_max_context_length")
        contexts = dict.fromkeys(names, context and int(context["value"]))
        return EngineInfo(contexts, slots=1, swaps_models=len(names) > 1)

    def tokenize(self, model: str, text: str) -> list[int] | None:
        answer = self._count({"prompt": text, "special": False})
        return answer and list(answer.get("ids") or [0] * int(answer["value"]))

    def count_prompt(self, generation: Generation) -> int | None:
        if generation.messages is not None:
            answer = self._count(
                {"messages": generation.messages, "tools": generation.options.offered_tools}
            )
            if answer and answer["value"] > 1:  # older releases take this for an empty prompt
                return int(answer["value"])
            generation = flattened(generation)
        answer = self._count({"prompt": generation.memory + generation.prompt})
        return answer and int(answer["value"])

    def _count(self, body: Json) -> Any:
        return self.transport.call_if_there("/api/extra/tokencount", body)

    def request_body(self, generation: Generation) -> Json:
        body = without("continue_final_message", "add_generation_prompt")(
            super().request_body(generation)
        )
        if generation.options.prefill:
            body["continue_assistant_turn"] = True
        return body
