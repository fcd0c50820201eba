"""Rewrites of a prompt or a chat. Each returns a new Generation."""

from dataclasses import replace

from llm_server.features import Feature, Unsupported
from llm_server.generation import Generation
from llm_server.generation_options import Thinking
from llm_server.messages import ContentPart, Message, content_text, left_out, message_text

_MARKERS = ("### USER:", "### ASSISTANT:", "### SYSTEM:", "### TOOL:")
_NEED_A_TEMPLATE: frozenset[Feature] = frozenset(
    {"tools", "images", "audio", "video", "logprobs", "template_options", "thinking_budget"}
)


def flattened(generation: Generation) -> Generation:
    if lost := generation.features() & _NEED_A_TEMPLATE:
        raise Unsupported(lost, "It has no chat template.")
    messages = generation.messages or []
    turns = [f"### {message['role'].upper()}: {message_text(message)}" for message in messages]
    if not generation.options.prefill:
        turns.append("### ASSISTANT:")
    # With their blank line as well, or every reply would end in one.
    markers = (*_MARKERS, *(gap + marker for gap in ("\n", "\n\n") for marker in _MARKERS))
    plain = replace(generation.options, tools=None, prefill=False, thinking=Thinking())
    plain.opens_reply = True
    prompt, stop = "\n\n".join(turns), (*generation.stop, *markers)
    return replace(generation, messages=None, prompt=prompt, stop=stop, options=plain)


def with_system_text(generation: Generation, text: str, *, last: bool = False) -> Generation:
    """Strict templates allow one system message, in first place, so an existing one is extended."""
    if generation.messages is None:
        batch = generation.batch and [
            f"{text}\n\n{prompt}" if isinstance(prompt, str) else prompt
            for prompt in generation.batch
        ]
        memory, pinned = f"{text}\n\n{generation.memory}", len(text) + 2 + generation.pinned
        return replace(generation, memory=memory, pinned=pinned, batch=batch)
    first, *rest = generation.messages
    if first["role"] != "system":
        return replace(generation, messages=[Message(role="system", content=text), first, *rest])
    first = _extended(first, after=f"\n\n{text}") if last else _extended(first, f"{text}\n\n")
    return replace(generation, messages=[first, *rest])


def continued(generation: Generation, text: str, reasoning: str = "") -> Generation:
    """Returns the request whose reply is what follows that reasoning and text."""
    if generation.messages is None:
        return replace(generation, prompt=generation.prompt + text)
    messages = generation.messages
    if not generation.options.prefill:
        messages = [*messages, Message(role="assistant", content="")]
    final = _extended(messages[-1], after=text)
    if reasoning:
        final["reasoning_content"] = (final.get("reasoning_content") or "") + reasoning
    options = replace(generation.options, prefill=True)
    return replace(generation, messages=[*messages[:-1], final], options=options)


def without_tool_images(generation: Generation) -> Generation:
    """An agent cannot take a tool's result back, so a refusal would end its whole session."""

    def readable(part: ContentPart, role: str) -> ContentPart:
        link = part.get("image_url")
        is_tools = link and (role == "tool" or link["url"] in generation.tool_images)
        return ContentPart(type="text", text=left_out("An image")) if is_tools else part

    messages = generation.messages and [
        message | {"content": [readable(part, message["role"]) for part in content]}
        if isinstance(content := message.get("content"), list)
        else message
        for message in generation.messages
    ]
    return replace(generation, messages=messages)


def without_media(generation: Generation) -> Generation:
    messages = generation.messages and [
        message | {"content": content_text(message)}
        if isinstance(message.get("content"), list)
        else message
        for message in generation.messages
    ]
    return replace(generation, messages=messages)


def _extended(message: Message, before: str = "", after: str = "") -> Message:
    content = message.get("content") or ""
    if isinstance(content, str):
        return message | {"content": before + content + after}
    parts = [ContentPart(type="text", text=before), *content, ContentPart(type="text", text=after)]
    extended: Message = {**message, "content": [part for part in parts if part.get("text") != ""]}
    return extended
