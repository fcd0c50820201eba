"""`/v1/rerank` and `/v2/rerank`."""

from typing import Annotated, NotRequired

from flask import Response
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from llm_server.errors import ServerError
from llm_server.events import Finished
from llm_server.generation import Json
from llm_server.routes.http.body import validated
from llm_server.routes.http.fields import at_most
from llm_server.routes.openai.handler import openai_error
from llm_server.routes.request_handler import BlockingHandler
from llm_server.routes.retrieval.embeddings import BatchUsage, usage_of
from llm_server.sampling import FAIL_FAST, Whole
from llm_server.tasks import Input, Rerank


class Document(TypedDict):
    text: str


class RerankFields(BaseModel):
    query: str = Field(min_length=1)
    documents: Annotated[list[str | Document], Field(min_length=1), FAIL_FAST]
    model: str = Field("", max_length=512)
    top_n: Whole = Field(0, description="0 gives all.")
    return_documents: bool = False
    max_tokens_per_doc: Annotated[Whole, Field(ge=1)] | None = None


class Ranked(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[Document]


class Ranking(TypedDict):
    id: str
    model: str
    results: list[Ranked]
    usage: BatchUsage


class RerankHandler(BlockingHandler):
    api = "rerank"
    ignores_unknown_model = True

    def parse(self, body: Json) -> Rerank:
        self._fields = fields = validated(RerankFields, body)
        at_most(self.settings.max_batch_inputs, len(fields.documents), "documents", "documents")
        self._texts = [
            document if isinstance(document, str) else document["text"]
            for document in fields.documents
        ]
        # Engines refuse an empty document, and clients need a score for every one.
        documents: list[Input] = [text or " " for text in self._texts]
        return Rerank(documents, fields.model, True, fields.query, fields.max_tokens_per_doc)

    def encode_reply(self, result: Finished) -> Json:
        scores, fields = [score for (score,) in result.rows], self._fields
        best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
        results = [
            {"index": at, "relevance_score": scores[at]}
            | ({"document": {"text": self._texts[at]}} if fields.return_documents else {})
            for at in best[: fields.top_n if fields.top_n > 0 else None]
        ]
        usage = usage_of(result)
        return {"id": self.job.id, "model": self.model_name, "results": results, "usage": usage}

    def render_error(self, error: ServerError) -> Response:
        return openai_error(error)
