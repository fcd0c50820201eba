"""The `/generate` server of vLLM 0.2."""

import math

from llm_server.errors import BackendError, ContextTooLong
from llm_server.generation import Generation, Json
from llm_server.llm.base import EngineInfo
from llm_server.llm.prompt_only import Pieces, PromptOnlyBackend
from llm_server.sampling import Rule, Rules, usual
from llm_server.text.fitting import estimate_tokens
from llm_server.wire.framing import json_records

RULES: Rules = {
    **usual("temperature", "top_k", "ignore_eos", "skip_special_tokens", "stop_token_ids"),
    **usual("num_beams", "length_penalty", "early_stopping"),
    "top_p": Rule(1e-6, 1),
    "presence_penalty": Rule(-2, 2),
    "frequency_penalty": Rule(-2, 2),
}


class LegacyVLLMBackend(PromptOnlyBackend):
    mode = "vllm-legacy"
    rules = RULES

    def probe(self) -> EngineInfo:
        try:
            self.transport.call("/generate")
        except BackendError as error:
            if error.status == 405:  # its only route, asked the wrong way so that nothing runs
                return EngineInfo({self.settings.model or "vllm-legacy": None})
            raise
        raise BackendError("is not vLLM's /generate server")

    def pieces(self, body: Json, max_tokens: int) -> Pieces:
        sent = len(body["prompt"])
        text = ""
        with self.transport.stream("/generate", _acceptable(body, max_tokens)) as chunks:
            for record in json_records(chunks):
                # Each record repeats the prompt and all output; half a character shows as U+FFFD.
                text = record["text"][0]
                whole = max(len(text.rstrip("\ufffd")), sent)
                yield text[sent:whole]
                sent = whole
        if not text:
            raise BackendError("sent an empty answer")
        context = self.settings.context_size or math.inf
        # Its only sign that a prompt is too long is to add nothing.
        if text == body["prompt"] and estimate_tokens(Generation(text)) >= context:
            raise ContextTooLong(f"The prompt is too long: this model's context holds {context}.")
        if text[sent:]:
            yield text[sent:]


def _acceptable(body: Json, max_tokens: int) -> Json:
    """This engine answers 500 to any combination that makes no sense to it."""
    body = body | {"max_tokens": max_tokens, "stream": True}
    if (beams := body.pop("num_beams", 1)) > 1:
        # Not streamed, since a later step may replace the best beam's text.
        body |= {"use_beam_search": True, "best_of": beams, "temperature": 0, "stream": False}
    else:
        body.pop("length_penalty", None)
        body.pop("early_stopping", None)
    if body.get("temperature", 1) < 1e-5:
        body |= {"temperature": 0, "top_p": 1, "top_k": -1}
    if body.get("top_k") == 0:
        body["top_k"] = -1
    return body
