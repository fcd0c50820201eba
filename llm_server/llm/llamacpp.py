"""llama.cpp's llama-server."""

import math
import re
from contextlib import closing, suppress
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from llm_server.errors import BackendError, InvalidRequest
from llm_server.features import Feature, Unsupported
from llm_server.generation import Delta, Generation, Json, Kind
from llm_server.generation_options import JsonOutput
from llm_server.llm.base import Deltas, EngineInfo
from llm_server.llm.chat_form import (
    ChatForm,
    fit_for_grammar,
)
from llm_server.llm.chunks import completion_logprobs
from llm_server.llm.error_patterns import ErrorPatterns
from llm_server.llm.listing import is_llama_swap
from llm_server.llm.openai import OpenAIBackend
from llm_server.llm.workarounds import joined, without
from llm_server.sampling import INT32, Rule, Rules, usual
from llm_server.wire.endpoint import EngineSettings
from llm_server.wire.failures import EngineRefusal, NoChatTemplate, status_in
from llm_server.wire.framing import sse_stream

if TYPE_CHECKING:
    from llm_server.wire.transport import Transport

RULES: Rules = {
    **usual("temperature", "top_p", "top_k", "min_p", "typical_p", "top_n_sigma"),
    **usual("presence_penalty", "frequency_penalty", "mirostat", "mirostat_tau", "mirostat_eta"),
    **usual("dynatemp_range", "dynatemp_exponent", "xtc_probability", "xtc_threshold"),
    **usual("dry_multiplier", "dry_base", "dry_allowed_length", "dry_sequence_breakers"),
    **usual("min_keep", "ignore_eos", "logit_bias", "grammar"),
    "repetition_penalty": Rule(0.01, name="repeat_penalty"),
    "repetition_range": Rule(-1, INT32, "repeat_last_n"),
    "dry_penalty_last_n": Rule(-1, INT32),
    "seed": Rule(0, 2**32 - 2),
}


_ERROR_PATTERNS = ErrorPatterns(
    # The template's way to refuse a chat is to raise.
    requests=r"Jinja Exception|is not supported|Failed to (load (image|audio)|parse|decode)"
    r"|json\.exception|Unsupported param|Invalid (url|tool|content)",
    missing={
        "image input is not supported": "images",
        "requires --jinja": "tools",
        "Infill is not supported": "suffix",
    },
)
_USUAL_SLOTS = 4


class LlamaCppBackend(OpenAIBackend):
    """It serves one model, or in router mode several, which it loads on demand."""

    mode = "llamacpp"
    rules = RULES
    supports = OpenAIBackend.supports - {"echo"}
    supports |= {"grammar", "prefill", "template_options", "thinking_budget"}
    chat_form = ChatForm(
        has_template_switch=True,
        has_effort_field=False,
        budget_field="thinking_budget_tokens",
        resumes_reasoning=True,
        mend_tool=fit_for_grammar,
    )
    max_stop_strings = math.inf
    error_patterns = _ERROR_PATTERNS

    def __init__(self, settings: EngineSettings, transport: "Transport") -> None:
        super().__init__(settings, transport)
        self._is_router = False
        self._properties: dict[str, Json] = {}  # by model; kept while a router has it unloaded

    def probe(self) -> EngineInfo:
        own = self.transport.call_if_there("/props") or {}  # unlike the list, this checks the key
        listed = self.list_models()
        self._is_router = own.get("role") == "router"
        if self._is_router:
            return self._probe_router(listed, own.get("max_instances", 1))
        names = [model["id"] for model in listed] or [self.settings.model or ""]
        self._properties = dict.fromkeys(names, own)
        info = replace(self._info(listed), swaps_models=is_llama_swap(listed))
        kinds = self.kinds_of(info, if_both="rerank")
        slots, context = own.get("total_slots"), next(iter(info.contexts.values()), None) or 0
        memory = context * (slots or 0)
        return replace(
            info, slots=slots, kinds=kinds, memory=memory, slot_memory=memory and context
        )

    def _probe_router(self, listed: list[Json], room: int) -> EngineInfo:
        states = {model["id"]: model.get("status", {}).get("value") for model in listed}
        loaded = [name for name, state in states.items() if state == "loaded"]
        for name in loaded:
            query = urlencode({"model": name, "autoload": "false"})
            with suppress(EngineRefusal, BackendError):  # it has been unloaded since, or is going
                self._properties[name] = self.transport.call(f"/props?{query}")
        told = [
            (self._properties.get(model["id"], {}).get("total_slots"), model) for model in listed
        ]
        slots = (total or _flag(model, "--parallel") or _USUAL_SLOTS for total, model in told)
        return replace(
            self._info(listed),
            slots=min(slots, default=None),
            kinds={model["id"]: kind for model in listed if (kind := _kind_by_flags(model))},
            swaps_models=0 < room < len(listed),
            loaded=tuple(loaded),
        )

    def _info(self, listed: list[Json]) -> EngineInfo:
        known = {model["id"]: self._properties.get(model["id"], {}) for model in listed}
        return EngineInfo(
            {model["id"]: _context_size(model, known[model["id"]]) for model in listed},
            unsupported={name: _unsupported_by(properties) for name, properties in known.items()},
            thinkers=frozenset(name for name, properties in known.items() if _thinks(properties)),
        )

    def unload(self, models: list[str]) -> bool:
        for model in models if self._is_router else ():
            self.transport.call("/models/unload", {"model": model})
        return self._is_router

    def gives_logits(self, model: str) -> bool:
        """llama.cpp turns only the scores of Qwen3's rerankers into probabilities."""
        path = self._properties.get(model, {}).get("model_path", "")
        return super().gives_logits(model) or "qwen3" not in f"{model} {path}".lower()

    def tokenize(self, model: str, text: str) -> list[int] | None:
        answer = self._ask("/tokenize", {"model": model, "content": text})
        return answer and list(answer["tokens"])

    def count_prompt(self, generation: Generation) -> int | None:
        prompt = generation.memory + generation.prompt
        if generation.messages is not None:
            if not (answer := self._ask("/apply-template", self.request_body(generation))):
                return None
            prompt = answer["prompt"]
        answer = self._ask(
            "/tokenize", {"model": generation.model, "content": prompt, "add_special": True}
        )
        return answer and len(answer["tokens"])

    def _ask(self, route: str, body: Json) -> Any:
        """Returns None where a router would have to load the model, which ends others' replies."""
        try:
            return self.transport.call_if_there(route + "?autoload=false" * self._is_router, body)
        except EngineRefusal as refusal:
            if "not loaded" not in str(refusal):
                raise
        return None

    def request_body(self, generation: Generation) -> Json:
        properties = self._properties.get(generation.model)
        if properties is None and not self._is_router:  # it serves its one model under any name
            properties = next(iter(self._properties.values()), None)
        if generation.messages is not None and (properties or {}).get("chat_template") == "":
            raise NoChatTemplate
        body = super().request_body(generation)
        output, tools = generation.options.output, generation.options.tools
        if isinstance(output, JsonOutput) and generation.messages is None:
            del body["response_format"]  # its route for raw prompts reads only `json_schema`
            body["json_schema"] = output.schema or {"type": "object"}
        elif isinstance(output, JsonOutput) and not output.schema:  # without one, it writes prose
            body["response_format"] = {"type": "json_object", "schema": {"type": "object"}}
        if tools and tools.forced_name:  # it would ignore the name
            body |= {"tools": self.chat_form.tools(tools.callable), "tool_choice": "required"}
        if "tools" in body and body.pop("logprobs", None):  # In a stream, it takes only this name.
            body["n_probs"] = max(body.pop("top_logprobs"), 1)
        messages = body.get("messages", [])
        while [message["role"] for message in messages[-2:]] == ["assistant", "assistant"]:
            messages = body["messages"] = [*messages[:-2], joined(*messages[-2:])]
        return body

    def generate(self, generation: Generation) -> Deltas:
        if generation.options.suffix:
            yield from self._infill(generation)
            return
        completion_tokens = offset = 0
        with closing(super().generate(generation)) as deltas:
            for delta in deltas:
                if delta.usage and generation.choices > 1:  # reported for each choice alone
                    completion_tokens += delta.usage["completion_tokens"]
                    delta.usage["completion_tokens"] = completion_tokens
                if delta.logprobs and generation.messages is None:
                    delta.logprobs = completion_logprobs(delta.logprobs["content"], offset)
                    offset += len(delta.text)
                yield delta

    def _infill(self, generation: Generation) -> Deltas:
        """Its OpenAI route ignores a suffix, and this one has a stream of its own."""
        if missing := generation.features() & {"choices", "logprobs"}:
            raise Unsupported(missing, "It cannot give that with a suffix.")
        body = without("prompt", "suffix")(self.adapted_body(generation))
        body["input_prefix"] = generation.memory + generation.prompt
        body |= {"input_suffix": generation.options.suffix, "n_predict": generation.max_tokens}
        try:
            with self.transport.stream("/infill", body) as chunks:
                for event in filter(lambda event: isinstance(event, dict), sse_stream(chunks)):
                    if event.get("error"):
                        raise self.transport.failure(status_in(event), event)
                    delta = Delta(event.get("content") or "")
                    if event.get("stop"):
                        delta.finish_reason = (
                            "length" if event.get("stop_type") == "limit" else "stop"
                        )
                        read, written = event.get("tokens_evaluated"), event.get("tokens_predicted")
                        delta.usage = {"prompt_tokens": read, "completion_tokens": written}
                    yield delta
        except (BackendError, InvalidRequest) as error:
            raise self.error_patterns.classify(error) from None


def _context_size(model: Json, properties: Json) -> int | None:
    """Returns one slot's context. For an unloaded model, only its flags tell."""
    told = properties.get("default_generation_settings", {}).get("n_ctx")
    flagged = _flag(model, "--ctx-size") // max(_flag(model, "--parallel"), 1)
    return int(told or (model.get("meta") or {}).get("n_ctx") or flagged) or None


def _flags(model: Json) -> list[str]:
    return list(model.get("status", {}).get("args", ()))


def _flag(model: Json, name: str) -> int:
    value = dict(pairwise(_flags(model))).get(name, "")
    return int(value) if value.isdecimal() else 0


def _kind_by_flags(model: Json) -> Kind | None:
    flags = _flags(model)
    if {"--rerank", "--reranking"} & {*flags} or ("--pooling", "rank") in pairwise(flags):
        return "rerank"
    return "embedding" if {"--embedding", "--embeddings"} & {*flags} else None


def _thinks(properties: Json) -> bool:
    return bool(re.search("<think>|thinking|reasoning", properties.get("chat_template") or ""))


def _unsupported_by(properties: Json) -> frozenset[Feature]:
    has: dict[Feature, object] = {
        "images": properties.get("modalities", {}).get("vision"),
        "audio": properties.get("modalities", {}).get("audio"),
        "tools": properties.get("chat_template_caps", {}).get("supports_tools"),
    }
    return frozenset(feature for feature, answer in has.items() if answer is False)
