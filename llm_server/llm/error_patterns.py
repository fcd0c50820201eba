"""Whose fault a failure is, where an engine's status says otherwise than its words."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from llm_server.errors import BackendError
from llm_server.features import Feature, Unsupported
from llm_server.wire.failures import EngineRefusal, SharedContextFull

_REFUSED = "The engine refused the request: "
_TELLING_CHARACTERS = 300  # further on, an engine may be quoting the request
# Any engine may stand behind mode `openai`, so these hold for all.
_REQUESTS = (
    r"\bflagged\b|content (management )?(policy|filter)"
    r"|Jinja Exception|(not|n't) (support|accept).{0,30}(image|vision|multi-?modal)"
    r"|(image|vision|multi-?modal).{0,60}(not supported|unsupported|only supported|not enabled)"
    r"|support image input|not a (vision|multi-?modal)"
)
_ENGINES = (
    r"model .{0,100}(not found|does not exist|is not loaded)|invalid model"
    r"|no models? (is |are )?loaded|credit balance|API key not valid"
)
# llama.cpp's, as for every model in a router's folder that has no preset.
_MISSING_FLAG = re.compile(r"Start it with `(--embeddings|--reranking)`")


@dataclass(frozen=True)
class ErrorPatterns:
    requests: str = _REQUESTS  # the request's fault, though the status blames the engine
    overfull: str = r"Context size has been exceeded"  # llama.cpp's, under whichever mode
    missing: Mapping[str, Feature] = field(default_factory=dict)

    def classify(self, error: Exception) -> Exception:
        if isinstance(error, EngineRefusal):
            words = str(error)
        elif isinstance(error, BackendError) and error.status in (403, 500, 501):
            words = error.detail
            if _says(self.overfull, words):
                problem = "ran out of context for all its replies"
                return SharedContextFull(problem, words, error.status)
            if flag := _MISSING_FLAG.search(words[:_TELLING_CHARACTERS]):
                return BackendError(f"runs this model without {flag[1]}", words, error.status)
        elif isinstance(error, BackendError) and error.status == 404:  # a gateway's "no route"
            is_requests = _says(_REQUESTS, error.detail)
            return EngineRefusal(f"{_REFUSED}{error.detail}") if is_requests else error
        else:
            return error
        message = words if isinstance(error, EngineRefusal) else _REFUSED + words
        for pattern, feature in self.missing.items():
            if _says(pattern, words):
                return Unsupported([feature], message)
        if isinstance(error, EngineRefusal):
            is_engines_fault = _says(_ENGINES, words)
            return BackendError("cannot serve the model", words, 404) if is_engines_fault else error
        return EngineRefusal(message) if _says(f"{self.requests}|{_REQUESTS}", words) else error


def _says(pattern: str, words: str) -> bool:
    return bool(re.search(pattern, words[:_TELLING_CHARACTERS], re.IGNORECASE))
