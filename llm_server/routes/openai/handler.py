"""What OpenAI's two generating routes share."""

import math
import re
from abc import abstractmethod
from functools import cached_property
from http.client import responses
from typing import ClassVar

import orjson
from flask import Response
from pydantic import BaseModel, Field

from llm_server.config.schema import Settings
from llm_server.errors import ServerError, TooManyRequests
from llm_server.events import Choice, Content, Failed, Finished, Logprobs, PartDelta
from llm_server.generation import Generation, Json
from llm_server.routes.http.context import error_body, error_response, with_retry_advice
from llm_server.routes.http.fields import GenerationFields, at_most, refuse
from llm_server.routes.http.sse import ServerSentEvents
from llm_server.routes.request_handler import RequestHandler
from llm_server.sampling import Whole
from llm_server.text.openai_options import OutputFields
from llm_server.text.openai_replies import change_of, usage_fields

_UNFIT_FOR_STATUS_LINE = re.compile(r"[^ -~]")


def openai_error(error: ServerError) -> Response:
    response = error_response(error, {"error": error_body(error)["error"]})
    # SillyTavern's blocking chat shows nothing but the status line.
    message = _UNFIT_FOR_STATUS_LINE.sub("?", str(error)[:200])
    response.status = f"{error.status} {responses.get(error.status, 'Error')}: {message}"
    if isinstance(error, TooManyRequests):
        response.headers["x-ratelimit-limit-requests"] = str(error.limit)
        response.headers["x-ratelimit-remaining-requests"] = "0"
        response.headers["x-ratelimit-reset-requests"] = f"{response.headers['Retry-After']}s"
    return with_retry_advice(response, error)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class OpenAIFields(GenerationFields, OutputFields):
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Whole = Field(1, ge=1)
    best_of: Whole = 1
    include_stop_str_in_output: bool = Field(False, description="Refused.")

    def generation(self, settings: Settings) -> Generation:
        at_most(settings.max_choices, self.n, "replies in n", "n")
        at_most(settings.max_choices, self.best_of, "replies in best_of", "best_of")
        refuse(self, "include_stop_str_in_output")
        generation = super().generation(settings)
        generation.n, generation.trim = self.n, settings.openai_silent_trim
        self.set_options(generation)
        if self.use_beam_search:  # vLLM runs as many beams as replies, or as `best_of`
            generation.samplers.setdefault("num_beams", max(self.n, self.best_of))
        return generation


class OpenAIHandler(ServerSentEvents, RequestHandler):
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]
    ignores_unknown_model = True
    _wants_usage = False

    @abstractmethod
    def encode_choice(self, choice: Choice) -> Json:
        """What a choice of a blocking reply holds beside its index, logprobs and finish reason."""

    @abstractmethod
    def encode_change(self, index: int, change: Json) -> Json:
        """The same for a chunk, given what it adds to that choice's message."""

    def generation_of(self, fields: OpenAIFields) -> Generation:
        self.streaming = fields.stream
        self._wants_usage = bool(fields.stream_options and fields.stream_options.include_usage)
        return fields.generation(self.settings)

    def encode_reply(self, result: Finished) -> Json:
        choices = [
            {
                "index": choice.index,
                **self.encode_choice(choice),
                "logprobs": choice.logprobs,
                "finish_reason": choice.reason,
            }
            for choice in result.choices
        ]
        usage = usage_fields(result.usage)
        return self._envelope(self.reply_object) | {"choices": choices, "usage": usage}

    def encode(self, event: Content) -> bytes:
        if isinstance(event, PartDelta):
            return self._chunk(event.choice, change_of(event), event.logprobs)
        if isinstance(event, Finished):
            return self._ending(event)
        if isinstance(event, Failed):  # and no [DONE], so that nothing takes it for complete
            return b"data: %b\n\n" % orjson.dumps({"error": error_body(event.error)["error"]})
        if isinstance(event, Logprobs):
            return self._chunk(event.choice, {}, event.logprobs)
        return b""

    def _ending(self, result: Finished) -> bytes:
        chunks = [self._chunk(choice.index, {}, reason=choice.reason) for choice in result.choices]
        if self._wants_usage:
            usage = orjson.dumps(usage_fields(result.usage))
            chunks.append(b'%b],"usage":%b}\n\n' % (self._chunk_start, usage))
        return b"".join([*chunks, b"data: [DONE]\n\n"])

    def _chunk(
        self, index: int, change: Json, logprobs: Json | None = None, reason: str | None = None
    ) -> bytes:
        choice = self.encode_change(index, change)
        choice["index"] = index
        choice["logprobs"] = logprobs
        choice["finish_reason"] = reason
        return b"%b%b]}\n\n" % (self._chunk_start, orjson.dumps(choice))

    @cached_property
    def _chunk_start(self) -> bytes:
        return b'data: %b,"choices":[' % orjson.dumps(self._envelope(self.chunk_object))[:-1]

    def _envelope(self, kind: str) -> Json:
        job = self.job
        head = {"id": f"{self.id_prefix}-{job.id}", "object": kind}
        return head | {"created": int(job.received), "model": self.model_name}

    def success_headers(self) -> dict[str, str]:
        return {"x-ratelimit-reset-requests": f"{math.ceil(self.job.place.estimated_wait)}s"}

    def render_error(self, error: ServerError) -> Response:
        return openai_error(error)
