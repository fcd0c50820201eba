"""`/v1/embeddings`."""

import base64
import struct
from array import array
from typing import Annotated, Literal

import orjson
from flask import Response
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from llm_server.config.schema import Settings
from llm_server.errors import InvalidRequest, ServerError
from llm_server.events import Finished
from llm_server.generation import Json
from llm_server.routes.http.body import validated
from llm_server.routes.http.fields import Prompts, at_most, each_of
from llm_server.routes.openai.handler import openai_error
from llm_server.routes.request_handler import BlockingHandler
from llm_server.sampling import Whole
from llm_server.tasks import Embedding


class EmbeddingFields(BaseModel):
    input: Prompts
    model: str = Field("", max_length=512)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[Whole, Field(ge=1)] | None = None
    input_type: str | None = Field(None, max_length=64)
    truncate: bool = Field(False, description="Cut an input that is too long, instead of a 400.")

    def task(self, settings: Settings) -> Embedding:
        inputs = each_of(self.input)
        at_most(settings.max_batch_inputs, len(inputs), "inputs", "input")
        for at, each in enumerate(inputs):
            if not each:
                field = f"input.{at}" if len(inputs) > 1 else "input"
                raise InvalidRequest(f"The field {field} is empty.", field=field)
        return Embedding(inputs, self.model, self.truncate, self.dimensions, self.input_type)


class Vector(TypedDict):
    object: str
    index: int
    embedding: list[float] | str


class BatchUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(TypedDict):
    object: str
    model: str
    data: list[Vector]
    usage: BatchUsage


class EmbeddingHandler(BlockingHandler):
    api = "embeddings"
    ignores_unknown_model = True
    _wants_base64 = False

    def parse(self, body: Json) -> Embedding:
        fields = validated(EmbeddingFields, body)
        self._wants_base64 = fields.encoding_format == "base64"
        return fields.task(self.settings)

    def encode_reply(self, result: Finished) -> Json:
        encode = _as_base64 if self._wants_base64 else as_numbers
        data = [
            {"object": "embedding", "index": at, "embedding": encode(row)}
            for at, row in enumerate(result.rows)
        ]
        return {"object": "list", "model": self.model_name, "data": data, "usage": usage_of(result)}

    def render_error(self, error: ServerError) -> Response:
        return openai_error(error)


def usage_of(result: Finished) -> BatchUsage:
    return {"prompt_tokens": result.usage.input, "total_tokens": result.usage.input}


def as_numbers(vector: "array[float]") -> orjson.Fragment:
    """Encodes one vector at a time. As lists, a batch's would take four times the memory."""
    return orjson.Fragment(orjson.dumps(vector.tolist()))


def _as_base64(vector: "array[float]") -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
