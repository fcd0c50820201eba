"""The stand-in's vectors and scores, which a test can work out for itself."""

import hashlib
import math
from array import array

from tests.support.engine import tokenizer
from tests.support.engine.generation import Job

DIMENSIONS = 8


def vector(text, model, dimensions=DIMENSIONS):
    """Of unit length, in 32-bit floats, and another for each model."""
    digest = hashlib.sha256(f"{model.removesuffix(':latest')}\n{text}".encode()).digest()
    values = [byte - 127.5 for byte in digest[:dimensions]]
    return array("f", [value / math.hypot(*values) for value in values]).tolist()


def raw_score(query, document):
    """The words that they share, less one."""
    return len(set(query.split()) & set(document.split())) - 1.0


def activated_score(query, document):
    return 1 / (1 + math.exp(-raw_score(query, document)))


def cut(text, tokens):
    return "".join(tokenizer.split(text)[:tokens])


def answer(engine, request, connection, texts, body_for):
    """Runs as a generation with a choice for each text, so that it can be held and failed."""
    tokens = sum(map(tokenizer.count, texts))

    def send(generation):
        list(generation.steps())
        connection.respond(200, body_for(generation.usage()["prompt_tokens"]))

    engine.generate(request, connection, Job(texts, tokens, max_tokens=1, stream=False), send)


def embedding_list(model, vectors, tokens):
    data = [
        {"object": "embedding", "index": index, "embedding": values}
        for index, values in enumerate(vectors)
    ]
    return {"object": "list", "model": model, "data": data, "usage": _usage(tokens)}


def ranking(model, scores, top_n, tokens, documents=None):
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": {"text": documents[index]}} if documents else {})
        for index, score in sorted(enumerate(scores), key=lambda pair: -pair[1])
    ]
    return {"model": model, "results": results[:top_n], "usage": _usage(tokens)}


def _usage(tokens):
    return {"prompt_tokens": tokens, "total_tokens": tokens}
