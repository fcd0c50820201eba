"""`/api/embed`, and `/api/embeddings` before it."""

import time

from flask import Response
from pydantic import BaseModel, Field

from llm_server.errors import ServerError
from llm_server.events import Finished
from llm_server.generation import Json
from llm_server.routes.http.body import validated
from llm_server.routes.ollama.handler import nanoseconds, ollama_error
from llm_server.routes.request_handler import BlockingHandler
from llm_server.routes.retrieval.embeddings import EmbeddingFields, as_numbers
from llm_server.tasks import Embedding


class EmbedFields(EmbeddingFields):
    truncate: bool = True


class OldEmbedFields(BaseModel):
    prompt: str = Field(min_length=1)
    model: str = Field("", max_length=512)


class EmbedHandler(BlockingHandler):
    api = "ollama-embed"
    ignores_unknown_model = True

    def parse(self, body: Json) -> Embedding:
        return validated(EmbedFields, body).task(self.settings)

    def encode_reply(self, result: Finished) -> Json:
        return {
            "model": self.model_name,
            "embeddings": [as_numbers(row) for row in result.rows],
            "prompt_eval_count": result.usage.input,
            "total_duration": nanoseconds(time.time() - self.job.received),
        }

    def render_error(self, error: ServerError) -> Response:
        return ollama_error(error)


class OldEmbedHandler(EmbedHandler):
    def parse(self, body: Json) -> Embedding:
        fields = validated(OldEmbedFields, body)
        return Embedding([fields.prompt], fields.model, trim=True)

    def encode_reply(self, result: Finished) -> Json:
        return {"embedding": as_numbers(result.rows[0])}
