"""Embeddings as OpenAI gives them, and rerank as Cohere does."""

from flask import Blueprint, Response

from llm_server.routes.description import JSON, Dialect, generating
from llm_server.routes.retrieval.embeddings import EmbeddingFields, EmbeddingHandler, EmbeddingList
from llm_server.routes.retrieval.rerank import Ranking, RerankFields, RerankHandler

blueprint = Blueprint("retrieval", __name__)


@blueprint.post("/v1/embeddings")
@blueprint.post("/embeddings")
@blueprint.post("/extra/embeddings")
def embeddings() -> Response:
    """A vector for each text."""
    return EmbeddingHandler().handle()


@blueprint.post("/v1/rerank")
@blueprint.post("/v2/rerank")
@blueprint.post("/rerank")
def rerank() -> Response:
    """Documents by their relevance to a query, best first."""
    return RerankHandler().handle()


DIALECT = Dialect(
    blueprint,
    {
        "embeddings": generating({JSON: EmbeddingList}, EmbeddingFields, {"input": "Hello"}),
        "rerank": generating(
            {JSON: Ranking}, RerankFields, {"query": "Pets", "documents": ["Taxes", "Cats"]}
        ),
    },
)
