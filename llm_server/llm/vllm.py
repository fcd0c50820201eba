"""vLLM's OpenAI-compatible server."""

from dataclasses import replace
from itertools import accumulate, islice
from typing import ClassVar

from llm_server.features import FEATURES
from llm_server.generation import Generation, Json
from llm_server.llm.base import Deltas, EngineInfo, Load, Workaround, without
from llm_server.llm.chunks import delta_of
from llm_server.llm.error_patterns import ErrorPatterns
from llm_server.llm.gauges import read_gauges
from llm_server.llm.openai import WORKAROUNDS, OpenAIBackend
from llm_server.llm.vllm_like import VLLMLikeBackend
from llm_server.sampling import ANY, COUNT, FRACTION, Rule, Rules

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
    "top_k": COUNT,
    "min_p": FRACTION,
    "repetition_penalty": Rule(0.01),
    "min_tokens": COUNT,
    "ignore_eos": ANY,
    "skip_special_tokens": ANY,
    "spaces_between_special_tokens": ANY,
    "add_bos_token": Rule(name="add_special_tokens"),
    "stop_token_ids": ANY,
    "banned_strings": Rule(name="bad_words"),
    "grammar": ANY,
    "num_beams": Rule(1),
    "length_penalty": ANY,
}


class VLLMBackend(VLLMLikeBackend):
    mode = "vllm"
    rules = RULES
    supports = frozenset(FEATURES)
    error_patterns = _ERROR_PATTERNS
    # With usage on every chunk, a reply that is cut short is still counted exactly.
    stream_options: ClassVar[Json] = {"include_usage": True, "continuous_usage_stats": True}
    trimming: ClassVar[Json] = {"truncate_prompt_tokens": -1}
    workarounds = _WORKAROUNDS

    def probe(self) -> EngineInfo:
        self.transport.call_if_there("/health")  # the model list outlives a dead engine core
        info = super().probe()
        return replace(info, kinds=self.kinds_of(info, if_both="embedding"))

    def load(self) -> Load | None:
        running, waiting, queries, hits = read_gauges(self.transport.read("/metrics"), _GAUGES)
        if running is None or waiting is None:
            return None
        return Load(int(running), int(waiting), queries or 0, hits or 0)

    def generate(self, generation: Generation) -> Deltas:
        return (
            self._beam_search(generation) if generation.uses_beams else super().generate(generation)
        )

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
    """As many as surely fit. Each counts twice, once with a blank, at up to a token a byte."""
    words = [word for word in words if word.strip()][: _MAX_BAD_WORDS // 2]
    totals = accumulate(2 * len(word.encode()) + 1 for word in words)
    return words[: sum(total <= _MAX_BAD_WORD_TOKENS for total in totals)]
