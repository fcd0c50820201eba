"""Which of the model names that an admin types are in doubt."""

from llm_server.cluster.names import unserved
from llm_server.config.schema import Settings

SETTINGS = Settings(models={"llama": {"aliases": ["big"]}, "gone": {"aliases": ["old"]}})


def test_a_name_is_known_in_every_spelling_that_a_request_may_use():
    typed = ["llama", "llama:latest", "big", "models/a.gguf", "Llama", "gone", "old", "old"]

    assert unserved(typed, ["llama:latest", "/models/a.gguf"], SETTINGS) == ["Llama", "gone", "old"]


def test_no_name_is_doubted_before_any_model_has_been_seen():
    assert unserved(["anything"], [], SETTINGS) == []
