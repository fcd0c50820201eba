"""The `/generate` demo server of vLLM 0.2.1, from its source: there is no recording."""

import json

from tests.support.engine import tokenizer
from tests.support.engine.flavours.base import Flavour, Refusal, as_list, is_number
from tests.support.engine.generation import Job

RANGES = {
    "n": lambda value: value >= 1,
    "max_tokens": lambda value: value >= 1,
    "temperature": lambda value: value >= 0,
    "top_p": lambda value: 0 < value <= 1,
    "top_k": lambda value: value == -1 or value >= 1,
    "presence_penalty": lambda value: -2 <= value <= 2,
    "frequency_penalty": lambda value: -2 <= value <= 2,
}
FIELDS = {
    *RANGES,
    *("prompt", "stream", "best_of", "stop", "stop_token_ids", "ignore_eos"),
    *("skip_special_tokens", "logprobs", "prompt_logprobs"),
    *("use_beam_search", "length_penalty", "early_stopping"),
}
UNCAUGHT = "Internal Server Error"


class VllmLegacy(Flavour):
    unfinished_event = b'{"text": ["'

    def __init__(self, engine):
        super().__init__(engine)
        self.routes = {("POST", "/generate"): self.generate}

    def error_body(self, status, message):
        return UNCAUGHT

    def generate(self, request, connection):
        body = request.body
        if not _is_valid(body):
            raise Refusal(500, UNCAUGHT)
        size = tokenizer.count(body["prompt"])
        job = Job(
            prompts=[body["prompt"]] * body.get("n", 1),
            prompt_tokens=size,
            max_tokens=min(body.get("max_tokens", 16), self.engine.context - size),
            stream=bool(body.get("stream")),
            stops=as_list(body.get("stop")),
        )
        self.engine.generate(request, connection, job, self._send)

    def _send(self, generation):
        connection, job = generation.connection, generation.job
        connection.stream_type = "application/octet-stream"
        if job.stream:
            connection.start_stream()
        texts = list(job.prompts)
        for _ in self._grow(texts, generation):
            if job.stream:
                connection.send_chunk(json.dumps({"text": texts}).encode() + b"\0")
        if job.stream:
            connection.end_stream()
        else:
            connection.respond(200, {"text": texts})

    def _grow(self, texts, generation):
        if generation.job.max_tokens < 1:  # too long a prompt comes back as it is, with no error
            generation.end("finished")
            yield
            return
        for step in generation.steps():
            texts[step.index] += step.text
            yield


def _is_valid(body):
    if not isinstance(body, dict) or not isinstance(body.get("prompt"), str) or set(body) - FIELDS:
        return False
    for name, allows in RANGES.items():
        if name in body and not (is_number(body[name]) and allows(body[name])):
            return False
    is_greedy = body.get("temperature") == 0
    return not is_greedy or (body.get("top_p", 1), body.get("top_k", -1)) == (1, -1)
