"""Whether a model chats, embeds or ranks. Model lists do not say."""

import contextlib
import re
from typing import TYPE_CHECKING

from llm_server.errors import MALFORMED, BackendError, InvalidRequest
from llm_server.generation import Json, Kind

if TYPE_CHECKING:
    from llm_server.wire.transport import Transport


def kind_by_name(model: str) -> Kind:
    if "rerank" in model.lower():
        return "rerank"
    return "embedding" if re.search("embed(?!ded)", model, re.IGNORECASE) else "chat"


def kind_by_trial(transport: "Transport", model: str, if_both: Kind) -> Kind | None:
    """Asks for one word's vector and score. None if the engine gives neither."""

    def answers(route: str, body: Json, field: str) -> bool:
        with contextlib.suppress(BackendError, InvalidRequest, *MALFORMED):
            return bool(transport.call(transport.api_root + route, {"model": model, **body})[field])
        return False

    embeds = answers("/embeddings", {"input": "a"}, "data")
    ranks = answers("/rerank", {"query": "a", "documents": ["a"]}, "results")
    return if_both if embeds and ranks else "embedding" if embeds else "rerank" if ranks else None
