"""The table of APIs. Each answers bare and under every prefix."""

from llm_server.routes import anthropic, kobold, lending, ollama, openai, responses, retrieval, v1
from llm_server.routes.general import invites, openapi, operations, token_counts

DIALECTS = (
    openai.DIALECT,
    kobold.DIALECT,
    v1.DIALECT,
    responses.DIALECT,
    anthropic.DIALECT,
    ollama.DIALECT,
    retrieval.DIALECT,
    token_counts.DIALECT,
    operations.DIALECT,
    invites.DIALECT,
    lending.DIALECT,
    openapi.DIALECT,
)
