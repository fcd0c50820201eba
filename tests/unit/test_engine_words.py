"""Whose fault a failure is, from the words of an engine that we know nothing about."""

import pytest

from llm_server.errors import BackendError, ContextTooLong
from llm_server.llm.error_patterns import ErrorPatterns
from llm_server.wire.failures import EngineRefusal, failure


def sorted_out(status, message, **fields):
    return ErrorPatterns().classify(failure(status, {"error": {"message": message, **fields}}, ()))


@pytest.mark.parametrize("status", [400, 413, 422, 500])
@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 512 tokens.",
        "request (600 tokens) exceeds the available context size (512 tokens)",
        "the input length exceeds the context length",
        "the prompt is longer than the context length",
        "Input length (600 tokens) exceeds the maximum allowed length (506 tokens).",
        "The input (600 tokens) is longer than the model's context length (512 tokens).",
        "Requested token count exceeds the model's maximum context length of 512 tokens.",
        "prompt is too long: 600 tokens > 512 maximum",
        "The input token count (600) exceeds the maximum number of tokens allowed (512).",
        "This model's maximum prompt length is 512 but the request contains 600 tokens.",
        "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 512.",
        "However, the model is loaded with context length of only 512 tokens, which is not enough.",
    ],
)
def test_too_long(status, message):
    assert isinstance(sorted_out(status, message), ContextTooLong)


def test_too_long_may_be_said_by_its_code_alone():
    assert isinstance(sorted_out(400, "Less.", code="context_length_exceeded"), ContextTooLong)


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (403, "Your input was flagged."),
        (500, "image input is not supported"),
        (500, "Jinja Exception: Conversation roles must alternate"),
    ],
)
def test_the_requests_fault_under_a_status_that_blames_the_engine(status, message):
    error = sorted_out(status, message)

    assert isinstance(error, EngineRefusal)
    assert message in str(error)


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "model 'x' not found"),
        (400, "Your credit balance is too low."),
        (403, "Forbidden"),
        (404, "Invalid URL (POST /v1/completions)"),
        (429, "Slow down."),
        (500, "CUDA out of memory"),
        (500, "Context size has been exceeded."),
        (503, "The request queue is full."),
    ],
)
def test_the_backends_fault(status, message):
    assert isinstance(sorted_out(status, message), BackendError)


def test_a_field_that_is_named_only_beside_the_message_is_named_in_ours():
    error = sorted_out(400, "Unknown parameter.", param="stream_options")

    assert "stream_options" in str(error)
