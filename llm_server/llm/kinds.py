"""Whether a model chats, embeds or ranks. Model lists do not say."""

import re
from typing import TYPE_CHECKING

from llm_server.errors import MALFORMED, BackendError, InvalidRequest
from llm_server.generation import Json, Kind
from llm_server.wire.failures import ConnectError, RemoteDisconnected

if TYPE_CHECKING:
    from llm_server.wire.transport import Transport


def kind_by_name(model: str) -> Kind:
    if "rerank" in model.lower():
        return "rerank"
    return "embedding" if re.search("embed(?!ded)", model, re.IGNORECASE) else "chat"


def may_pass(error: Exception) -> bool:
    """Whether the same question could get an answer later."""
    is_busy = isinstance(error, BackendError) and error.status in (408, 429, 502, 503, 504)
    return is_busy or isinstance(error, RemoteDisconnected | ConnectError)


def kind_by_trial(transport: "Transport", model: str, if_both: Kind) -> Kind | None:
    """Asks for one word's vector and score. None if the engine gives neither.

    Raises if either is left open: half an answer would make an embedding model of a reranker.
    """

    def answers(route: str, body: Json, field: str) -> bool:
        try:
            return bool(transport.call(transport.api_root + route, {"model": model, **body})[field])
        except (BackendError, InvalidRequest, *MALFORMED) as error:
            if may_pass(error):
                raise
        return False

    embeds = answers("/embeddings", {"input": "a"}, "data")
    ranks = answers("/rerank", {"query": "a", "documents": ["a"]}, "results")
    return if_both if embeds and ranks else "embedding" if embeds else "rerank" if ranks else None
