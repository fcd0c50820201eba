"""Embeddings and rerank in the queue, when engines fail, and while their kind is in doubt."""

import pytest

from tests.support.clients import background, begin, generate, wait_until
from tests.support.engine import faults, words
from tests.support.engine.flavours.base import Refusal
from tests.support.engine.retrieval import activated_score, vector

TEXTS = [f"text {number}" for number in range(70)]
SLICES = [TEXTS[:32], TEXTS[32:64], TEXTS[64:]]
VECTORS = [vector(text, "bge") for text in TEXTS]
ANN, BOB = "10.51.100.1", "10.51.100.2"


@pytest.fixture
def embedder(make_engine):
    def make(flavour="llamacpp", model="bge", **options):
        return make_engine(flavour, model=model, kind="embedding", **options)

    return make


@pytest.fixture
def serve(make_server):
    """Returns once every engine is up, and has forgotten being asked for its kind."""

    def start(*engines, **config):
        server = make_server(*engines, **config)
        wait_until(lambda: server.log().count(" is up: ") >= len(engines))
        for engine in engines:
            engine.reset()
        return server

    return start


def embed(server, texts="cats", model=None, **options):
    return server.post("/v1/embeddings", {"model": model, "input": texts}, **options)


def vectors_of(response):
    assert response.status_code == 200, response.text
    return [entry["embedding"] for entry in response.json()["data"]]


def begin_embedding(server, texts, **options):
    return begin(server, path="/v1/embeddings", input=texts, **options)


def test_a_large_batch_lets_another_member_in_between_its_slices(serve, embedder):
    engine = embedder(slots=1)
    server = serve(engine)
    gate = engine.hold(times=1)
    large = background(embed, server, TEXTS, ip=ANN)
    gate.wait()
    small = background(embed, server, "cats", ip=BOB)
    server.wait_queue(queued=1, processing=1)

    gate.release()

    assert vectors_of(small.result(10)) == [vector("cats", "bge")]
    assert vectors_of(large.result(10)) == VECTORS
    assert engine.batches == [SLICES[0], ["cats"], *SLICES[1:]]
    assert engine.peak == 1
    assert server.row_of(small.result())["queue_time"] > 0
    server.wait_idle()


def test_long_texts_make_smaller_slices(serve, embedder):
    engine = embedder()
    server = serve(engine)

    assert len(vectors_of(embed(server, ["word " * 2000] * 5))) == 5
    assert list(map(len, engine.batches)) == [2, 2, 1]


def test_a_batch_counts_as_one_request_at_once(serve, embedder):
    server = serve(embedder(), simultaneous_requests_per_ip=1)

    assert vectors_of(embed(server, TEXTS, ip=ANN)) == VECTORS


def test_a_chat_and_a_batch_share_an_engine_that_swaps(serve, make_engine):
    models = {"bge": {"capabilities": ["embedding"]}, "talker": {}}
    engine = make_engine("ollama", quirks={"models": models})
    server = serve(engine)
    gate = engine.hold(times=1)
    batch = background(embed, server, TEXTS, ip=ANN)
    gate.wait()
    chat = background(generate, server, "chat", ip=BOB)
    server.wait_queue(queued=1, processing=1)

    gate.release()

    assert chat.result(20).text == words(5)
    assert vectors_of(batch.result(20)) == VECTORS
    assert engine.loads == ["bge:latest", "talker:latest"]
    assert engine.peak == 1
    server.wait_idle()


def test_a_client_that_leaves_frees_the_engine_and_pays_for_what_was_begun(serve, embedder):
    engine = embedder(slots=1)
    server = serve(engine)
    gate = engine.hold(when=TEXTS[40])
    running = begin_embedding(server, TEXTS, ip=ANN)
    gate.wait()
    waiting = begin_embedding(server, "cats", ip=BOB)
    server.wait_queue(queued=1, processing=1)

    waiting.drop()
    server.wait_queue(queued=0, processing=1)
    running.drop()

    wait_until(lambda: engine.cancelled)
    server.wait_idle()
    first, second = server.rows(2)
    assert engine.batches == SLICES[:2]
    assert (first["outcome"], first["charged"]) == ("cancelled", True)
    assert 64 < first["prompt_tokens"] < 200  # a slice as counted, and one as estimated
    assert (second["outcome"], second["charged"]) == ("cancelled", False)


@pytest.mark.parametrize(
    "fault",
    [
        faults.Status(500),
        faults.Html(),
        faults.Silence(),
        faults.Status(200, {"data": [{"index": 0, "embedding": [1.0] * 8}]}),
        faults.Status(200, {"data": [{"index": 0, "embedding": [1.0] * 8}] * 32}),
        faults.Status(200, {"data": [{"embedding": [None] * 8}] * 32}),
        faults.Status(200, {"data": [{"embedding": [1.0] * 4}] * 32}),
    ],
    ids=["500", "html", "silent", "too few", "one index", "nulls", "another size"],
)
def test_another_backend_takes_over_in_mid_batch(serve, embedder, fault):
    engines = [embedder("llamacpp"), embedder("vllm")]
    server = serve(*engines, first_token_timeout=1 if fault.lasts else None)
    engines[0].share_faults(engines[1])
    engines[0].fail(fault, when=TEXTS[40], times=1)

    response = embed(server, TEXTS)

    assert vectors_of(response) == VECTORS
    assert [engine.batches.count(SLICES[1]) for engine in engines] == [1, 1]
    assert sum(len(engine.batches) for engine in engines) == 4
    row = server.row_of(response)
    assert (row["outcome"], row["prompt_tokens"]) == ("served", 140)
    server.wait_idle()


def test_a_batch_outlives_its_engine(serve, embedder):
    engines = [embedder(), embedder()]
    server = serve(*engines)
    gates = [engine.hold(when=TEXTS[40]) for engine in engines]
    batch = background(embed, server, TEXTS)
    (dying,) = wait_until(lambda: [at for at, gate in enumerate(gates) if gate.held])

    gates[1 - dying].release()
    engines[dying].stop()

    assert vectors_of(batch.result(10)) == VECTORS
    assert engines[1 - dying].batches[-2:] == SLICES[1:]
    assert server.rows(1)[0]["prompt_tokens"] == 140
    server.wait_idle()


def test_a_rerank_fails_over_but_never_mixes_two_scales(serve, make_engine):
    flavours = ("llamacpp", "vllm")
    engines = [make_engine(flavour, model="jina", kind="rerank") for flavour in flavours]
    server = serve(*engines)
    body = {"query": "text", "documents": TEXTS}
    engines[0].share_faults(engines[1])
    engines[0].fail(faults.Status(500), times=1)

    results = server.post("/v1/rerank", body).json()["results"]

    assert sorted(len(engine.batches) for engine in engines) == [1, 3]
    assert [it["relevance_score"] for it in results] == [activated_score("text", TEXTS[0])] * 70

    engines[0].fail(faults.Status(500), when=TEXTS[40], times=1)
    assert server.post("/v1/rerank", body).status_code == 503
    server.wait_idle()


def test_a_failed_batch_is_an_error_and_never_goes_to_another_model(serve, embedder):
    engine, other = embedder(), embedder(model="e5")
    server = serve(engine, other)
    engine.fail(faults.Status(500), when=TEXTS[40])

    at_once, midway = embed(server, TEXTS[40]), embed(server, TEXTS, "bge")
    engine.stop()
    down = [embed(server, model=model) for model in ("bge", None)]

    assert [it.status_code for it in (at_once, midway, *down)] == [503] * 4
    assert other.batches == []
    rows = [server.row_of(it) for it in (at_once, midway)]
    assert [(it["charged"], it["prompt_tokens"]) for it in rows] == [(False, 0), (True, 64)]
    server.wait_idle()


def test_a_text_too_long_for_one_backend_goes_whole_to_a_larger(serve, embedder):
    small, large = embedder(context=16), embedder(context=64)
    server = serve(small, large)
    text = "a " * 20  # by an estimate, it fits both

    for path in ("/v1/embeddings", "/api/embed") * 3:
        assert server.post(path, {"input": text}).ok

    assert (small.batches, large.batches) == ([], [[text]] * 6)


def test_defaults_outlast_a_new_model_and_a_restart_with_their_engines_down(
    serve, embedder, make_engine
):
    first = [embedder(model="nomic"), make_engine("llamacpp", model="marco", kind="rerank")]
    later = [embedder(model="bge"), make_engine("llamacpp", model="jina", kind="rerank")]
    server = serve(*first, probe_interval=0.1)
    ranking = {"query": "a", "documents": ["a"]}
    assert embed(server, model="text-embedding-3").json()["model"] == "nomic"
    server.stop()
    server.edit_config(cluster=[*later, *first])
    for engine in first:
        engine.stop()

    server.start()

    wait_until(lambda: embed(server, model="bge").ok)
    assert embed(server).json()["error"]["code"] == "model_unavailable"
    assert embed(server, model="nomic").status_code == 503
    assert embed(server, model="text-embedding-3").status_code == 404
    assert server.post("/v1/rerank", ranking).status_code == 503
    for engine in first:
        engine.start()
    wait_until(lambda: embed(server).ok and server.post("/v1/rerank", ranking).ok)
    assert vectors_of(embed(server)) == [vector("cats", "nomic")]
    assert server.post("/v1/rerank", ranking).json()["model"] == "marco"


@pytest.mark.parametrize("is_named", [False, True], ids=["by its URL", "named in the config"])
def test_a_model_whose_engine_was_never_up_is_waited_for(make_server, embedder, is_named):
    engine, late = embedder(), embedder(model="e5")
    late.stop()
    server = make_server(engine, late.entry(model="e5" if is_named else None), probe_interval=0.1)

    early = embed(server, model="e5")
    late.start()

    assert early.status_code == 503
    assert "backend-2" in early.text
    wait_until(lambda: embed(server, model="e5").ok)
    assert vectors_of(embed(server, model="e5")) == [vector("cats", "e5")]


def test_llamacpp_without_its_flag_is_told_which(make_server, make_engine):
    server = make_server(make_engine("llamacpp", model="nomic-embed"))

    response = embed(server)

    assert response.status_code == 503
    assert "the backend runs this model without --embeddings" in response.text


def test_a_server_without_the_kind_says_so(server):
    ranking = server.post("/v1/rerank", {"query": "a", "documents": ["a"]})

    for response, kind in ((embed(server), "embedding"), (ranking, "rerank")):
        assert response.status_code == 404
        assert f"no model of the kind {kind}" in response.text


@pytest.mark.parametrize(
    ("flavour", "kind", "route"),
    [
        ("llamacpp", "embedding", "/v1/embeddings"),
        ("llamacpp", "rerank", "/v1/rerank"),
        ("vllm", "embedding", "/v1/embeddings"),
        ("ollama", "embedding", "/api/show"),
    ],
)
def test_an_engine_that_was_too_busy_to_tell_its_kind_is_asked_again(
    make_server, make_engine, flavour, kind, route
):
    engine = make_engine(flavour, model="mini", kind=kind)
    usual = engine.routes["POST", route]

    def busy(*_):
        raise Refusal(503, {"error": "Busy"})

    engine.routes["POST", route] = busy
    server = make_server(engine, probe_interval=0.1)
    assert embed(server, model="mini").status_code != 200  # a reranker's would mean nothing

    engine.routes["POST", route] = usual

    wait_until(lambda: f"its kind is {kind}" in generate(server, "chat", model="mini").shown)
    engine.reset()
    wait_until(lambda: len(engine.requests) > 6)
    assert route not in {request.route for request in engine.requests}


def test_engines_that_swap_tell_kinds_without_loading(make_server, make_engine):
    flags = {
        "a": ["--embeddings"],
        "b": ["--embeddings", "--reranking"],
        "c": ["--embeddings", "--pooling", "rank"],
    }
    router = make_engine("llamacpp", quirks={"models": dict.fromkeys("abcd", 512), "flags": flags})
    ollama = make_engine("ollama", model="bge-reranker", kind="embedding")
    server = make_server(router, ollama)
    wait_until(lambda: server.log().count(" is up: ") == 2)

    for model, kind in zip("abc", ("embedding", "rerank", "rerank"), strict=True):
        assert f"its kind is {kind}" in generate(server, "chat", model=model).shown
    assert "its kind is rerank" in embed(server, model="bge-reranker").text
    assert router.loads == ollama.loads == []


@pytest.mark.parametrize("flavour", ["llamacpp", "vllm"])
def test_llama_swap_is_not_asked_for_kinds_whatever_the_mode(make_server, embedder, flavour):
    engine = embedder(flavour)
    listed = [{"id": name, "owned_by": "llama-swap"} for name in ("a", "b")]
    engine.routes["GET", "/v1/models"] = lambda *_: {"data": listed}

    make_server(engine)

    assert [request.route for request in engine.requests if request.method == "POST"] == []


def test_a_model_that_was_removed_is_not_answered_by_the_one_that_remains(serve, embedder):
    old, new = embedder(model="old"), embedder()
    server = serve(old, new)

    server.edit_config(cluster=[new])
    server.restart()

    assert embed(server, model="old").status_code == 404
    assert vectors_of(embed(server, model="never-heard-of")) == [vector("cats", "bge")]
