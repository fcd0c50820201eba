"""Released functions and aliases that the core no longer needs."""

from collections.abc import Callable, Iterator
from typing import Any, Literal
from wsgiref.types import WSGIEnvironment

from llm_server.generation import Generation
from llm_server.text.fitting import Counter, fitted
from llm_server.wire.answers import AnswerParser

Mode = Literal["vllm", "llamacpp", "openai", "vllm-legacy", "oobabooga"]


def dechunked(data: bytes, receive: Callable[[], bytes]) -> Iterator[bytes]:
    answer = AnswerParser()
    yield answer.feed(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + data)
    while not answer.is_whole:
        yield answer.feed(receive())


def fit(generation: Generation, context: int, count: Counter, reserve: int) -> Generation:
    return fitted(generation, context, count, reserve).generation


def addressed_model(environ: WSGIEnvironment, cluster: Any, asked: str = "") -> Any:
    """The model that a question is about. Raises if it could not generate now."""
    from llm_server.routes.http.paths import model_in_url

    model = model_in_url(environ, cluster) or cluster.find(asked) or cluster.default()
    if not model.usable():
        raise model.unavailable()
    return model
