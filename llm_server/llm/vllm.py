"""vLLM's OpenAI-compatible server."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, islice
from typing import ClassVar

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from llm_server.errors import BackendError, InvalidRequest
from llm_server.features import FEATURES
from llm_server.generation import Generation, Json
from llm_server.llm.base import Deltas, EngineInfo, Load
from llm_server.llm.chat_form import (
    ChatForm,
)
from llm_server.llm.chunks import delta_of
from llm_server.llm.error_patterns import ErrorPatterns
from llm_server.llm.openai import OpenAIBackend
from llm_server.llm.workarounds import WORKAROUNDS, Workaround, without
from llm_server.sampling import Rule, Rules, usual

_WORKAROUNDS = WORKAROUNDS | {
    # An id outside the vocabulary means that the preset was made for another model, so its other
    # ids are wrong too.
    "no token ids": Workaround(r"token_id\(s\)", without("logit_bias", "stop_token_ids"), False),
    "speculative decoding": Workaround("speculative decoding", without("logit_bias", "min_p")),
}
# It cannot be asked about these, and says so only when a request needs one.
_ERROR_PATTERNS = ErrorPatterns(
    missing={
        "requires --(enable-auto-tool-choice|tool-call-parser)": "tools",
        r"is not a multimodal model|At most 0 image\(s\)": "images",
    }
)
_GAUGES = (
    *("vllm:num_requests_running", "vllm:num_requests_waiting"),
    *("vllm:prefix_cache_queries_total", "vllm:prefix_cache_hits_total"),
)
# Its GPU worker has room for no more, and finds that out only once the request runs.
_MAX_BIASES = 1024
_MAX_STOP_IDS = 128
_MAX_BAD_WORDS = 128
_MAX_BAD_WORD_TOKENS = 1024

RULES: Rules = {
    **OpenAIBackend.rules,
    **usual("top_k", "min_p", "repetition_penalty", "min_tokens", "ignore_eos"),
    **usual("skip_special_tokens", "spaces_between_special_tokens", "stop_token_ids", "grammar"),
    **usual("num_beams", "length_penalty"),
    "add_bos_token": Rule(name="add_special_tokens"),
    "banned_strings": Rule(name="bad_words"),
}


class VLLMLikeBackend(OpenAIBackend):
    """What vLLM and SGLang share: their tokenizer route, and options for the chat template."""

    names_stop = True
    counted_fields: ClassVar[tuple[str, ...]] = ("messages", "tools", "chat_template_kwargs")

    def tokenize(self, model: str, text: str) -> list[int] | None:
        return self._tokens({"model": model, "prompt": text, "add_special_tokens": False})

    def count_prompt(self, generation: Generation) -> int | None:
        if generation.messages is None:
            body: Json = {"prompt": generation.memory + generation.prompt}
        else:
            chat = self.request_body(generation)
            body = {name: chat[name] for name in self.counted_fields if name in chat}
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
        return body


class VLLMBackend(VLLMLikeBackend):
    mode = "vllm"
    rules = RULES
    supports = frozenset(FEATURES)
    error_patterns = _ERROR_PATTERNS
    # With usage on every chunk, a reply that is cut short is still counted exactly.
    stream_options: ClassVar[Json] = {"include_usage": True, "continuous_usage_stats": True}
    trimming: ClassVar[Json] = {"truncate_prompt_tokens": -1}
    workarounds = _WORKAROUNDS
    counted_fields = (
        *VLLMLikeBackend.counted_fields,
        "continue_final_message",
        "add_generation_prompt",
    )
    chat_form = ChatForm(
        has_template_switch=True,
        budget_field="thinking_token_budget",
        reasoning_fields=("reasoning", "reasoning_content"),  # Older releases read the second.
        mislabels_prefill=True,
    )
    _memory: int | None = None

    def probe(self) -> EngineInfo:
        self.transport.call_if_there("/health")  # the model list outlives a dead engine core
        info = super().probe()
        if self._memory is None:  # It cannot change until a restart, which makes a new instance.
            self._memory = self._read_memory()
        return replace(
            info, kinds=self.kinds_of(info, if_both="embedding"), memory=self._memory or 0
        )

    def _read_memory(self) -> int | None:
        """A conversation may land on any data-parallel rank, so their memory is not summed."""
        try:
            samples = _samples(self.transport.read("/metrics"), ["vllm:cache_config_info"])
        except (BackendError, InvalidRequest) as error:
            return 0 if 400 <= (error.status or 0) < 500 else None
        for sample in samples:
            # Blocks of models with several kinds of layer hold fewer tokens than their size says.
            told = {name: int(n) for name, n in sample.labels.items() if n.isdecimal()}
            of_blocks = told.get("num_gpu_blocks", 0) * told.get("block_size", 0)
            return told.get("kv_cache_size_tokens", of_blocks)
        return 0

    def load(self) -> Load | None:
        running, waiting, queries, hits = read_gauges(self.transport.read("/metrics"), _GAUGES)
        if running is None or waiting is None:
            return None
        return Load(int(running), int(waiting), queries or 0, hits or 0)

    def generate(self, generation: Generation) -> Deltas:
        generate = self._beam_search if generation.uses_beams else super().generate
        return generate(generation)

    def _beam_search(self, generation: Generation) -> Deltas:
        """vLLM cannot stream beams, and returns them all, best first."""
        beams = max(generation.samplers.get("num_beams", 1), generation.n)
        body = without("stream", "stream_options")(self.adapted_body(generation))
        body |= {"use_beam_search": True, "n": beams}
        answer = self.transport.call(self.route(generation), body)
        kept = [choice for at, choice in enumerate(answer["choices"]) if at % beams < generation.n]
        for index, choice in enumerate(kept):
            yield delta_of(choice | {"index": index}, answer["usage"])

    def request_body(self, generation: Generation) -> Json:
        body = super().request_body(generation)
        if body.pop("num_beams", 1) == 1:
            body.pop("length_penalty", None)
        if generation.n > 1 and body.get("temperature", 1) < 0.01:
            body["temperature"] = 0.01  # several greedy replies are refused
        if generation.messages is not None:
            body.pop("add_special_tokens", None)  # the template has added them already
        if "bad_words" in body:
            body["bad_words"] = _bad_words(body["bad_words"])
        if "logit_bias" in body:
            body["logit_bias"] = dict(islice(body["logit_bias"].items(), _MAX_BIASES))
        if "stop_token_ids" in body:
            body["stop_token_ids"] = body["stop_token_ids"][:_MAX_STOP_IDS]
        if grammar := body.pop("grammar", None):
            body["structured_outputs"] = {"grammar": grammar}
        return body


def _bad_words(words: list[str]) -> list[str]:
    """Returns as many as surely fit. Each counts twice, with and without a leading blank."""
    words = [word for word in words if word.strip()][: _MAX_BAD_WORDS // 2]
    totals = accumulate(2 * len(word.encode()) + 1 for word in words)
    return words[: sum(total <= _MAX_BAD_WORD_TOKENS for total in totals)]


def read_gauges(page: bytes, names: Sequence[str]) -> list[float | None]:
    sums: dict[str, float] = {}
    for sample in _samples(page, names):
        sums[sample.name] = sums.get(sample.name, 0) + sample.value
    return [sums.get(name) for name in names]


def _samples(page: bytes, names: Sequence[str]) -> list[Sample]:
    # The page is long and the parser slow, so it gets only the lines that matter.
    wanted = rf"(?m)^(?:{'|'.join(map(re.escape, names))})[ {{].*"
    lines = "\n".join(re.findall(wanted, page.decode(errors="replace")))
    return [sample for family in text_string_to_metric_families(lines) for sample in family.samples]
