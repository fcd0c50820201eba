"""Embeddings and rerank as a client sees them, on each engine that has them."""

import base64
import contextlib
import json
import struct

import pytest

from tests.support.clients import generate
from tests.support.engine import Engine, faults, tokenizer
from tests.support.engine.retrieval import activated_score, cut, vector
from tests.support.recordings import FOLDER
from tests.support.sharing import serving

pytestmark = pytest.mark.xdist_group("retrieval")

CONTEXT = 64
# No name gives its kind away.
MODELS = {
    "bge": ("llamacpp", "embedding"),
    "e5": ("vllm", "embedding"),
    "nomic:latest": ("ollama", "embedding"),
    "jina": ("llamacpp", "rerank"),
    "marco": ("vllm", "rerank"),
    "talker": ("llamacpp", "chat"),
}
EMBEDDERS = ["bge", "e5", "nomic:latest"]
RERANKERS = ["jina", "marco"]
TIERS = {"short": {"max_context": 20}}
QUERY = "when does the ferry leave"
DOCUMENTS = ["cats sleep", "the ferry does leave at noon", "the taxes"]
LONG = " ".join(f"w{number}" for number in range(300))


@pytest.fixture(scope="module")
def running():
    with contextlib.ExitStack() as stack:
        engines = {
            name: stack.enter_context(Engine(flavour, model=name, kind=kind, context=CONTEXT))
            for name, (flavour, kind) in MODELS.items()
        }
        entries = [engine.entry(mode=None) for engine in engines.values()]
        server = stack.enter_context(serving(*entries, max_batch_inputs=100, tiers=TIERS))
        for name in MODELS:
            server.wait_for_log(f"is up: {name} ")
        yield server, engines


@pytest.fixture
def engines(running):
    for engine in running[1].values():
        engine.reset()
    return running[1]


@pytest.fixture
def server(running, engines):
    yield running[0]
    running[0].wait_idle()


def embed(server, texts, model="bge", key=None, **fields):
    return server.post("/v1/embeddings", {"model": model, "input": texts, **fields}, key=key)


def rerank(server, documents=DOCUMENTS, model="jina", query=QUERY, **fields):
    body = {"model": model, "query": query, "documents": documents}
    return server.post("/v1/rerank", body | fields)


def score(query, document):
    """From 0 to 1, whether the engine gives that or a logit."""
    return pytest.approx(activated_score(query, document))


def vectors_of(response):
    assert response.status_code == 200, response.text
    return [entry["embedding"] for entry in response.json()["data"]]


def refusal_of(response):
    error = response.json()["error"]
    return response.status_code, error["code"]


def unpacked(text):
    data = base64.b64decode(text)
    return list(struct.unpack(f"<{len(data) // 4}f", data))


@pytest.mark.parametrize("model", EMBEDDERS)
def test_a_large_batch_goes_in_slices_and_comes_back_in_order(server, engines, model):
    texts = [f"text {number}" for number in range(70)]

    reply = embed(server, texts, model).json()

    assert reply == {
        "object": "list",
        "model": model,
        "data": [
            {"object": "embedding", "index": index, "embedding": vector(text, model)}
            for index, text in enumerate(texts)
        ],
        "usage": {"prompt_tokens": 140, "total_tokens": 140},
    }
    assert engines[model].batches == [texts[:32], texts[32:64], texts[64:]]


def test_vectors_that_an_engine_lists_backwards_are_put_in_order(server, engines):
    data = [{"index": 1, "embedding": [0.0, 1.0]}, {"index": 0, "embedding": [1.0, 0.0]}]
    engines["bge"].fail(faults.Status(200, {"data": data}))

    response = embed(server, ["first", "second"])

    assert vectors_of(response) == [[1.0, 0.0], [0.0, 1.0]]
    assert response.json()["usage"]["prompt_tokens"] > 0  # estimated, since it told none


def test_base64_holds_little_endian_floats(server):
    (packed,) = vectors_of(embed(server, "cats", encoding_format="base64"))

    assert unpacked(packed) == vector("cats", "bge")


def test_the_openai_sdk_reads_the_vectors(server):
    client = server.openai().with_options(_extra_kwargs={"_strict_response_validation": False})

    reply = client.embeddings.create(model="e5", input=["cats", "taxes"])  # asks for base64

    assert [it.embedding for it in reply.data] == [vector("cats", "e5"), vector("taxes", "e5")]


@pytest.mark.parametrize("model", ["bge", "nomic:latest"])
def test_dimensions_are_honoured_where_the_engine_is_not_asked_to(server, model):
    too_many = embed(server, "cats", model, dimensions=9)

    assert vectors_of(embed(server, "cats", model, dimensions=3)) == [
        pytest.approx(vector("cats", model, 3))
    ]
    assert too_many.status_code == 400
    assert "dimensions is 9, but this model has 8" in too_many.text


def test_vllm_decides_whether_its_model_can_lose_dimensions(server, engines, monkeypatch):
    refused = embed(server, "cats", "e5", dimensions=3)
    monkeypatch.setattr(engines["e5"].quirks, "is_matryoshka", True)

    assert refused.status_code == 400
    assert "matryoshka" in refused.text
    assert vectors_of(embed(server, "cats", "e5", dimensions=3)) == [vector("cats", "e5", 3)]


@pytest.mark.parametrize("model", ["bge", "e5"])
def test_token_ids_are_one_input_or_several(server, model):
    texts = ["a b", "c d e"]
    ids = [tokenizer.encode(text) for text in texts]

    assert vectors_of(embed(server, ids, model)) == [vector(text, model) for text in texts]
    assert vectors_of(embed(server, ids[0], model)) == [vector(texts[0], model)]


def test_ollama_takes_no_token_ids(server):
    refused = embed(server, [1, 2], "nomic")

    assert refused.status_code == 400
    assert "text only" in refused.text


@pytest.mark.parametrize("model", EMBEDDERS)
def test_a_text_that_is_too_long_is_refused_and_harms_no_backend(server, engines, model):
    refused = embed(server, ["cats", LONG], model)
    natively = server.post("/api/embed", {"model": model, "input": LONG, "truncate": False})

    assert refusal_of(refused) == (400, "context_length_exceeded")
    assert natively.status_code == 400
    assert natively.json() == {"error": refused.json()["error"]["message"]}
    assert not server.row_of(refused)["charged"]
    assert engines[model].batches == []
    assert "too large to process" not in server.log()  # as a backend's failure would be


@pytest.mark.parametrize("model", EMBEDDERS)
@pytest.mark.parametrize("path", ["/v1/embeddings", "/api/embed"])
def test_with_truncation_only_the_long_text_loses_its_end(server, engines, model, path):
    whole = cut(LONG, CONTEXT)
    body = {"model": model, "input": ["cats", LONG, whole]}

    reply = server.post(path, body | ({} if path == "/api/embed" else {"truncate": True})).json()

    first, kept, last = (text for batch in engines[model].batches for text in batch)
    assert (first, last) == ("cats", whole)
    assert LONG.startswith(kept)
    assert tokenizer.count(kept) >= CONTEXT * 0.85
    vectors = reply.get("embeddings") or [entry["embedding"] for entry in reply["data"]]
    assert vectors == [vector(text, model) for text in (first, kept, last)]


@pytest.mark.parametrize("model", RERANKERS)
def test_every_document_gets_the_engines_score_and_the_best_is_first(server, model):
    reply = rerank(server, model=model).json()

    assert reply["results"] == [
        {"index": index, "relevance_score": score(QUERY, DOCUMENTS[index])} for index in (1, 2, 0)
    ]
    assert (reply["model"], reply["usage"]["total_tokens"]) == (model, 25)
    assert len(rerank(server, model=model, top_n=0).json()["results"]) == 3


@pytest.mark.parametrize("model", RERANKERS)
def test_the_best_are_chosen_across_slices(server, engines, model):
    documents = ["nothing"] * 70
    documents[5], documents[40], documents[69] = "ferry", "the ferry does leave", "the ferry"

    results = rerank(server, documents, model, top_n=3, return_documents=True).json()["results"]

    assert [(it["index"], it["document"]["text"]) for it in results] == [
        (index, documents[index]) for index in (40, 69, 5)
    ]
    assert list(map(len, engines[model].batches)) == [32, 32, 6]


@pytest.mark.parametrize("model", RERANKERS)
def test_long_and_empty_documents_get_a_score_and_are_returned_whole(server, model):
    documents = ["", f"the ferry {LONG} does leave"]

    results = rerank(server, documents, model, return_documents=True).json()["results"]

    assert [(it["relevance_score"], it["document"]["text"]) for it in results] == [
        (score(QUERY, "the ferry"), documents[1]),
        (score(QUERY, ""), ""),
    ]


def test_a_long_query_loses_its_end_and_not_the_document(server, engines):
    results = rerank(server, ["w1 w2 w3"], query=LONG).json()["results"]

    assert results == [{"index": 0, "relevance_score": score(LONG, "w1 w2 w3")}]


def test_each_kind_has_its_own_default(server):
    assert server.post("/v1/embeddings", {"input": "cats"}).json()["model"] == "bge"
    assert rerank(server, model=None).json()["model"] == "jina"
    assert rerank(server, model="rerank-v3.5").json()["model"] == "jina"
    assert generate(server, "chat").body["model"] == "talker"
    assert server.get("/v1/models").json()["data"][0]["id"] == "talker"


def test_the_urls_model_beats_the_bodys(server):
    response = server.post("/e5/v1/embeddings", {"model": "bge", "input": "cats"})

    assert vectors_of(response) == [vector("cats", "e5")]


@pytest.mark.parametrize("path", ["/v1/embeddings", "/api/embed", "/api/embeddings"])
def test_an_unknown_name_is_a_404_among_several_embedding_models(server, engines, path):
    response = server.post(path, {"model": "text-embedding-3", "input": "a", "prompt": "a"})

    assert response.status_code == 404
    assert "embedding models are: bge, e5, nomic:latest." in response.text
    assert not any(engine.generations for engine in engines.values())


@pytest.mark.parametrize(
    ("path", "model", "words"),
    [
        ("/v1/embeddings", "talker", "cannot embed: its kind is chat. Use one of: bge, e5,"),
        ("/v1/embeddings", "jina", "cannot embed: its kind is rerank"),
        ("/api/embed", "marco", "cannot embed: its kind is rerank"),
        ("/v1/rerank", "e5", "cannot rerank: its kind is embedding. Use one of: jina, marco."),
        ("/v1/completions", "bge", "cannot write text: its kind is embedding. Use one of: talker."),
        ("/api/generate", "nomic", "cannot write text"),
    ],
)
def test_a_model_of_the_wrong_kind_is_a_400(server, engines, path, model, words):
    body = {"model": model, "input": "a", "prompt": "a", "query": "a", "documents": ["a"]}

    response = server.post(path, body | {"stream": False})

    assert response.status_code == 400
    assert words in response.text
    assert not any(engine.generations for engine in engines.values())


def test_a_key_gets_its_own_model_of_the_kind_or_is_told_that_it_has_none(server):
    key = server.add_key(models="talker,e5")

    assert vectors_of(embed(server, "cats", None, key)) == [vector("cats", "e5")]
    assert refusal_of(embed(server, "cats", "bge", key)) == (403, "model_not_allowed")
    assert embed(server, "cats", "talker", key).json()["error"]["message"].endswith("of: e5.")
    ranking = server.post("/v1/rerank", {"query": "a", "documents": ["a"]}, key=key)
    assert refusal_of(ranking) == (403, "model_not_allowed")


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/embeddings", {}, "input"),
        ("/v1/embeddings", {"input": None}, "input"),
        ("/v1/embeddings", {"input": ""}, "input is empty"),
        ("/v1/embeddings", {"input": []}, "input is empty"),
        ("/v1/embeddings", {"input": ["a", ""]}, "input.1 is empty"),
        ("/v1/embeddings", {"input": [[1], []]}, "input.1 is empty"),
        ("/v1/embeddings", {"input": 5}, "input"),
        ("/v1/embeddings", {"input": ["a", {"text": "b"}]}, "input.1"),
        ("/v1/embeddings", {"input": [-1]}, "input.0"),
        ("/v1/embeddings", {"input": ["a"] * 101}, "101, and the limit is 100"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "model": ["bge"]}, "model"),
        ("/api/embed", {"input": "a", "truncate": "END"}, "truncate"),
        ("/api/embeddings", {"input": "a"}, "prompt"),
        ("/v1/rerank", {"documents": ["a"]}, "query"),
        ("/v1/rerank", {"query": "", "documents": ["a"]}, "query"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": "a"}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": ["a", {"title": "b"}]}, "documents.1"),
        ("/v1/rerank", {"query": "a", "documents": ["a"] * 101}, "Too many documents"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "top_n": "all"}, "top_n"),
    ],
)
def test_bad_input_is_a_400_that_names_the_cause(running, engines, path, body, words):
    response = running[0].post(path, body)

    error = response.json()["error"]
    assert response.status_code == 400
    assert words in (error if path.startswith("/api") else error["message"])
    assert not any(engine.generations for engine in engines.values())


def test_nulls_and_half_an_emoji_are_no_error(server):
    fields = dict.fromkeys(("encoding_format", "dimensions", "truncate", "user"))

    assert vectors_of(embed(server, "cats", **fields)) == [vector("cats", "bge")]
    assert len(vectors_of(embed(server, "cats \ud83d"))) == 1


def test_a_batch_is_one_use_and_one_row_without_vectors(server):
    key, texts = server.add_key(max_uses=1), [f"text {number}" for number in range(70)]

    response = embed(server, texts, key=key)

    row = server.row_of(response)
    assert (row["api"], row["model"], row["outcome"]) == ("embeddings", "bge", "served")
    assert (row["prompt_tokens"], row["response_tokens"], row["charged"]) == (140, 0, True)
    assert (json.loads(row["prompt"]), row["response"]) == (texts, None)
    assert str(vectors_of(response)[0][0])[:8] not in str(row) + server.log()
    used = server.get("/api/usage", key=key)
    assert embed(server, "cats", key=key).status_code in (401, 403, 429)
    assert used.json()["used"]["uses"] == 1


def test_tokens_count_against_the_daily_quota(server):
    key = server.add_key(daily_tokens=100)

    response = embed(server, [f"text {number}" for number in range(70)], key=key)

    assert len(vectors_of(response)) == 70
    server.row_of(response)
    assert server.get("/api/usage", key=key).json()["used"]["tokens_today"] == 140
    assert embed(server, "cats", key=key).status_code == 429


def test_a_reranks_row_has_its_texts_and_scores(server):
    row = server.row_of(rerank(server))

    assert (row["api"], row["model"], row["prompt_tokens"]) == ("rerank", "jina", 25)
    assert json.loads(row["prompt"]) == {"query": QUERY, "documents": DOCUMENTS}
    assert json.loads(row["response"]) == [score(QUERY, it) for it in DOCUMENTS]


def test_what_real_clients_send_is_answered(make_server, make_engine):
    """They all name `test-model`, which is unknown here, and so means the one of each kind."""
    kinds = {"bge": "embedding", "jina": "rerank"}
    server = make_server(*(make_engine("llamacpp", model=k, kind=it) for k, it in kinds.items()))
    server.wait_for_log("is up: bge")
    server.wait_for_log("is up: jina")
    recorded = json.loads((FOLDER / "dialect-requests.json").read_text(encoding="utf-8"))
    question, answer = "When does the ferry leave?", "The ferry leaves at noon."

    replies = {
        it["name"]: server.post(it["path"], it["body"], headers=it["headers"]).json()
        for it in recorded
        if "embed" in it["path"] or "rerank" in it["path"]
    }

    def vectors(name):
        return [entry["embedding"] for entry in replies.pop(name)["data"]]

    both = (question, "At noon.")
    assert list(map(unpacked, vectors("embeddings-default-base64"))) == [vector(question, "bge")]
    assert vectors("embeddings-float-batch-dimensions") == [
        pytest.approx(vector(text, "bge", 3)) for text in both
    ]
    assert list(map(unpacked, vectors("embeddings-token-ids"))) == [
        vector(tokenizer.decode([101, 2043, 102]), "bge")
    ]
    assert replies.pop("rerank-v2")["results"] == [{"index": 0, "relevance_score": 0.5}]
    assert replies.pop("rerank-v1-objects")["results"] == [
        {"index": 0, "relevance_score": 0.5, "document": {"text": answer}},
        {"index": 1, "relevance_score": score("", ""), "document": {"text": "Cats sleep a lot."}},
    ]
    assert replies.pop("ollama-embed")["embeddings"] == [vector(text, "bge") for text in both]
    assert replies == {"ollama-embeddings-legacy": {"embedding": vector(question, "bge")}}


def test_a_tiers_context_holds_for_each_input(server, engines):
    key, text = server.add_key(tier="short"), cut(LONG, 40)
    body = {"model": "jina", "query": QUERY, "documents": [text]}

    assert refusal_of(embed(server, [text], key=key)) == (400, "context_length_exceeded")
    assert embed(server, [text], key=key, truncate=True).ok
    assert server.post("/v1/rerank", body, key=key).ok

    assert 15 <= tokenizer.count(*engines["bge"].batches[-1]) <= 20
    assert 15 <= sum(map(tokenizer.count, [QUERY, cut_document(engines["jina"])])) <= 20


def test_max_tokens_per_doc_holds(server, engines):
    ranked = rerank(server, [LONG], max_tokens_per_doc=10, return_documents=True).json()

    assert 8 <= tokenizer.count(cut_document(engines["jina"])) <= 10
    assert ranked["results"][0]["document"]["text"] == LONG


def cut_document(engine):
    return engine.batches[-1][-1].removeprefix(QUERY).strip()
