"""The Python names that docs/architecture.md shows are there. No others are promised."""

import inspect
import pkgutil

import pytest

# Its table, and what its how-tos and tests/system/lines_dialect.py use. The example's own test
# covers `RequestHandler.settings`, which only an instance has.
DOCUMENTED = {
    "errors": "",
    "events": "Failed Finished PartDelta",
    "events:Choice": "text stop_string",
    "events:Failed": "error",
    "events:Finished": "choices usage",
    "events:PartDelta": "text",
    "events:Usage": "output",
    "generation": "Generation Delta",
    "generation:Generation": "prompt",
    "llm.base": "LLMBackend EngineInfo",
    "llm.base:LLMBackend": "mode rules probe generate owned_by recognises",
    "llm.detection": "BACKENDS",
    "llm.openai": "OpenAIBackend",
    "routes.description": "JSON Connection Dialect generating",
    "routes.dialects": "DIALECTS",
    "routes.http.body": "validated",
    "routes.http.context": "error_response",
    "routes.http.fields:GenerationFields": "generation",
    "routes.http.sse:ServerSentEvents": "stream_type encode_keep_alive",
    "routes.request_handler:RequestHandler": (
        "api stream_type heartbeat streaming "
        "handle parse encode_reply encode encode_keep_alive render_error"
    ),
    "runtime.hosted": "hosted_app",
    "sampling": "Rule",
    "text.chats": "Chat",
    "wire.transport": "Transport",
}


@pytest.mark.parametrize("place", DOCUMENTED)
def test_every_documented_name_exists(place):
    owner = pkgutil.resolve_name(f"llm_server.{place}")

    # What a subclass must set is only an annotation.
    declared = [it for cls in getattr(owner, "__mro__", ()) for it in inspect.get_annotations(cls)]

    assert not [
        it for it in DOCUMENTED[place].split() if not (hasattr(owner, it) or it in declared)
    ]
