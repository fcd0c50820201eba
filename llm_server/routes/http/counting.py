"""What the routes that count tokens share. Most need no key, so they have a rate limit."""

import contextlib
from dataclasses import replace

from flask import request

from llm_server.errors import TooManyRequests
from llm_server.queue.connection import QueueUnavailable
from llm_server.routes.http.body import read_object, validated
from llm_server.routes.http.callers import addresses, known_caller
from llm_server.routes.http.context import services
from llm_server.routes.http.fields import GenerationFields, at_most
from llm_server.routes.http.models import model_in_question
from llm_server.text.fitting import estimate_tokens
from llm_server.text.prompts import with_system_text


def count_chat(fields: type[GenerationFields]) -> int:
    """What the engine would read, template and tools included; estimated if it cannot say."""
    settings = services().settings
    known_caller(request.environ, services())
    chat = validated(fields, read_object(request.environ, settings)).generation(settings)
    limit = settings.max_token_count_length
    at_most(limit, sum(map(len, chat.texts())), "characters to count", "messages")
    model = model_in_question(chat.model).model
    throttle_counts()
    chat = replace(chat, model=model.name, max_tokens=1)
    if model.settings.system_prompt:
        chat = with_system_text(chat, model.settings.system_prompt)
    return services().tokenizer.count_prompt(model, chat) or estimate_tokens(chat)


def throttle_counts() -> None:
    settings = services().settings
    limit = settings.token_counts_per_minute
    network = addresses().caller(request.environ, settings).network
    with contextlib.suppress(QueueUnavailable):  # counting can go on without Redis
        if wait := services().store.throttle(f"count:{network}", limit, 60):
            message = f"Too many token counts: the limit is {limit} a minute."
            raise TooManyRequests(message, limit=limit, retry_after=wait)
