"""Cuts growing starts from a prompt. Each is a request whose tokens begin the prompt's too."""

from collections.abc import Iterator
from dataclasses import replace

import orjson

from llm_server.generation import Generation
from llm_server.generation_options import Options, Tools
from llm_server.messages import ContentPart, Message, message_text

# Templates want a user's message, and some engines would continue a last one of the assistant's.
_CLOSING = Message(role="user", content=".")


def prompt_starts(generation: Generation, first: float, step: float) -> Iterator[Generation]:
    """Yields requests for one token. They end `step`, twice `step` and so on after `first`, which
    are shares of the prompt. The last leaves about one step unread."""
    options, messages = generation.options, generation.messages
    tools = options.tools and Tools(
        options.tools.definitions, "none" if options.tools.choice == "none" else "auto"
    )
    # Only what the template renders is kept.
    rendered = Options(tools, None, options.thinking, options.template_arguments)
    bare = replace(generation, max_tokens=1, n=1, stop=(), samplers={}, options=rendered)
    sizes = [
        len(message_text(message)) + len(message.get("reasoning_content") or "")
        for message in messages or ()
    ]
    text = generation.memory + generation.prompt
    of_tools = len(orjson.dumps(options.offered_tools)) if options.offered_tools else 0
    total, share, last = of_tools + sum(sizes) + len(text), first + step, None
    while share < 1 - step / 2:
        end = int(total * share)
        if messages is None:
            yield replace(bare, memory="", prompt=text[:end])
        else:
            # Templates put the tools before or after the system message, so those two go together.
            is_opening = of_tools and messages[0]["role"] == "system"
            start = _chat_up_to(messages, sizes, max(end - of_tools, sizes[0] if is_opening else 1))
            if start != last:
                yield replace(bare, messages=(last := start))
        share += step


def _chat_up_to(messages: list[Message], sizes: list[int], characters: int) -> list[Message]:
    kept = []
    for message, size in zip(messages, sizes, strict=True):
        # A call's arguments cannot be cut, and a call needs its result.
        if characters <= size and not message.get("tool_calls"):
            kept.append(_cut(message, max(characters, 1)))
            break
        kept.append(message)
        characters -= size
    return kept if kept[-1]["role"] in ("user", "tool") else [*kept, _CLOSING]


def _cut(message: Message, characters: int) -> Message:
    if not isinstance(content := message.get("content") or "", list):
        return {**message, "content": content[:characters]}
    parts: list[ContentPart] = []
    for part in content:
        text = part.get("text") or ""
        parts.append(part | {"text": text[:characters]} if text else part)
        if (characters := characters - len(text)) <= 0:
            break
    return {**message, "content": parts}
