"""KoboldAI's dialect, which also takes oobabooga's field names: both call `/v1/generate`."""

import orjson
from flask import Response
from pydantic import BaseModel, Field, field_validator

from llm_server.errors import InvalidRequest, ServerError
from llm_server.events import Content, Failed, Finished, PartDelta, Text
from llm_server.generation import Generation, Json
from llm_server.routes.http.body import validated
from llm_server.routes.http.context import error_body, error_response, json_response
from llm_server.routes.http.fields import GenerationFields, refuse
from llm_server.routes.http.sse import EVENT_STREAM, ServerSentEvents
from llm_server.routes.request_handler import RequestHandler
from llm_server.sampling import Whole, named
from llm_server.text.openai_options import OutputFields

_SMALLEST_CONTEXT = 16  # a client that asks for less means "not set"


class GenkeyFields(BaseModel):
    genkey: str = Field("", coerce_numbers_to_str=True)

    @field_validator("genkey")
    @classmethod
    def _bounded(cls, genkey: str) -> str:
        return genkey[:512]  # it is kept while the request waits, and real ones have 8 letters


class KoboldFields(GenerationFields, OutputFields, GenkeyFields):
    prompt: str
    memory: str = ""
    max_context_length: Whole | None = named("max_context_length", "truncation_length")
    n: Whole = Field(1, le=1)
    images: object = Field(None, description="Refused.")
    logprobs: object = Field(None, description="Refused.")


class KoboldHandler(ServerSentEvents, RequestHandler):
    api = "kobold"

    def parse(self, body: Json) -> Generation:
        fields = validated(KoboldFields, body)
        if not fields.prompt and not fields.memory:
            raise InvalidRequest("The field prompt is empty.", field="prompt")
        self.job.genkey = fields.genkey
        refuse(fields, "images", "logprobs")
        generation = fields.generation(self.settings)
        fields.set_options(generation)
        generation.prompt, generation.memory, generation.trim = fields.prompt, fields.memory, True
        if (fields.max_context_length or 0) >= _SMALLEST_CONTEXT:
            generation.context_limit = fields.max_context_length or 0
        return generation

    def encode_reply(self, result: Finished) -> Json:
        choice = result.choices[0]
        return {
            "results": [
                {
                    "text": choice.text,
                    "finish_reason": choice.reason,
                    "prompt_tokens": result.usage.input,
                    "completion_tokens": result.usage.output,
                }
            ]
        }

    def render_error(self, error: ServerError) -> Response:
        if not self.settings.errors_as_text:
            # No `results`: Lite would paste them into the story. SillyTavern 1.10 shows `result`.
            return error_response(error, error_body(error) | {"result": str(error)})
        if self.streaming:
            return Response(self.encode(Failed(error)), content_type=EVENT_STREAM)
        return json_response({"results": [{"text": self.as_text(error), "finish_reason": "error"}]})

    def encode(self, event: Content) -> bytes:
        if isinstance(event, PartDelta) and isinstance(event.part, Text):
            data = {"token": event.text}
        elif isinstance(event, Finished):
            data = {"token": "", "finish_reason": event.choices[0].reason}
        elif isinstance(event, Failed):  # these clients know no error event
            data = {"token": self.as_text(event.error), "finish_reason": "error"}
        else:
            return b""
        return b"event: message\ndata: %b\n\n" % orjson.dumps(data)


class KoboldStreamHandler(KoboldHandler):
    api = "kobold-sse"
    streaming = True
