"""Real MiniLM models give the same vectors and scores through the server as directly."""

import math

import pytest
import requests

from tests.support.sharing import serving

pytestmark = pytest.mark.more_engines

QUERY = "When does the ferry leave?"
TEXTS = ["Cats sleep a lot.", "The ferry leaves at noon.", "Taxes are due in April."]
MANY = [f"Ferry number {number} leaves soon." for number in range(40)]
LONG = "The ferry leaves at noon. " * 200


@pytest.fixture(scope="module")
def server(real_retrievers):
    embedder, ranker, ollama = real_retrievers
    entries = [embedder.entry(mode=None), ranker.entry(mode=None)]
    with serving(*entries, ollama.entry(mode=None, serve_as="on-ollama")) as it:
        for name in ("minilm", "marco", "on-ollama"):
            it.wait_for_log(f"is up: {name} ")
        yield it


def directly(engine, path, **body):
    response = requests.post(engine.url + path, json={"model": engine.model, **body}, timeout=60)
    response.raise_for_status()
    return response.json()


def alike(vectors):
    """Texts that are computed together differ in their last digits."""
    return [pytest.approx(vector, abs=1e-3) for vector in vectors]


def test_llamacpps_vector_is_the_same_to_the_last_digit(server, real_retrievers):
    direct = directly(real_retrievers[0], "/v1/embeddings", input=QUERY)

    reply = server.openai().embeddings.create(model="minilm", input=QUERY, encoding_format="float")

    assert reply.data[0].embedding == direct["data"][0]["embedding"]
    assert len(reply.data[0].embedding) == 384
    assert reply.usage.prompt_tokens == direct["usage"]["prompt_tokens"] == 8


def test_a_batch_of_several_slices_keeps_its_order(server, real_retrievers):
    direct = directly(real_retrievers[0], "/v1/embeddings", input=MANY)

    reply = server.post("/v1/embeddings", {"model": "minilm", "input": MANY}).json()

    vectors = [entry["embedding"] for entry in reply["data"]]
    assert vectors == alike(entry["embedding"] for entry in direct["data"])
    assert reply["usage"] == direct["usage"]


def test_token_ids_give_the_vector_of_their_text(server, real_retrievers):
    ids = directly(real_retrievers[0], "/tokenize", content=QUERY, add_special=True)["tokens"]

    by_ids, by_text = (server.post("/v1/embeddings", {"input": it}).json() for it in (ids, QUERY))

    assert by_ids == by_text


def test_ollamas_vectors_are_the_same_also_with_fewer_dimensions(server, real_retrievers):
    for options in ({}, {"dimensions": 16}):
        direct = directly(real_retrievers[2], "/api/embed", input=TEXTS, **options)

        reply = server.post("/api/embed", {"model": "on-ollama", "input": TEXTS, **options}).json()

        assert reply["embeddings"] == alike(direct["embeddings"])
        assert reply["prompt_eval_count"] == direct["prompt_eval_count"]


def test_the_scores_are_the_same_and_the_answer_comes_first(server, real_retrievers):
    direct = directly(real_retrievers[1], "/v1/rerank", query=QUERY, documents=TEXTS)

    reply = server.post("/v2/rerank", {"query": QUERY, "documents": TEXTS}).json()

    assert reply["results"] == [pytest.approx(it, abs=1e-2) for it in direct["results"]]
    assert (reply["model"], reply["results"][0]["index"]) == ("marco", 1)
    assert reply["usage"] == direct["usage"]


@pytest.mark.parametrize("model", ["minilm", "on-ollama"])
def test_a_long_text_is_refused_or_cut_as_asked(server, model):
    body = {"model": model, "input": [LONG, *TEXTS]}

    refused = server.post("/v1/embeddings", body)
    long, *others = server.post("/api/embed", body).json()["embeddings"]

    assert refused.status_code == 400
    assert refused.json()["error"]["code"] == "context_length_exceeded"
    distances = [math.dist(long, other) for other in others]
    assert min(distances) == distances[1]


def test_a_long_document_is_ranked_by_its_start(server):
    reply = server.post("/v1/rerank", {"query": QUERY, "documents": [TEXTS[0], LONG, ""]}).json()

    assert [len(reply["results"]), reply["results"][0]["index"]] == [3, 1]


def test_the_rerankers_meaningless_vectors_are_never_served(server, real_retrievers):
    assert directly(real_retrievers[1], "/v1/embeddings", input=QUERY)["data"]

    refused = server.post("/v1/embeddings", {"model": "marco", "input": QUERY})

    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "wrong_model_kind")


def test_an_id_outside_the_vocabulary_is_the_requests_fault(server):
    refused = server.post("/v1/embeddings", {"input": [99_999_999]})

    assert refused.status_code == 400
    assert "invalid tokens" in refused.json()["error"]["message"]
