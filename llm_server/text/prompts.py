"""Rewrites of a prompt or a chat. Each returns a new Generation."""

from dataclasses import replace

from llm_server.features import Feature, Unsupported
from llm_server.generation import CONSTRAINT_OPTIONS, Generation, Json, message_text

_MARKERS = ("### USER:", "### ASSISTANT:", "### SYSTEM:", "### TOOL:")
_NEED_A_TEMPLATE: frozenset[Feature] = frozenset(
    {"tools", "images", "audio", "video", "logprobs", "template_options", "thinking_budget"}
)
_RAW_OPTIONS = CONSTRAINT_OPTIONS | {"allowed_token_ids", "use_beam_search"}
# An engine could not take these up from the middle of a reply.
_NOT_CONTINUABLE: frozenset[Feature] = frozenset(
    {"choices", "schema", "grammar", "regex", "choice", "structured_outputs"}
)


def flattened(generation: Generation) -> Generation:
    """A chat as a raw prompt, for a model that has no template of its own."""
    if lost := generation.features() & _NEED_A_TEMPLATE:
        raise Unsupported(lost, "It has no chat template.")
    messages = generation.messages or []
    turns = [f"### {message['role'].upper()}: {message_text(message)}" for message in messages]
    if not generation.options.get("continue_final_message"):
        turns.append("### ASSISTANT:")
    # With their blank line as well, or every reply would end in one.
    markers = (*_MARKERS, *(gap + marker for gap in ("\n", "\n\n") for marker in _MARKERS))
    return replace(
        generation,
        messages=None,
        prompt="\n\n".join(turns),
        stop=(*generation.stop, *markers),
        options={name: it for name, it in generation.options.items() if name in _RAW_OPTIONS},
    )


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
        return replace(generation, messages=[{"role": "system", "content": text}, first, *rest])
    first = _extended(first, after=f"\n\n{text}") if last else _extended(first, f"{text}\n\n")
    return replace(generation, messages=[first, *rest])


def is_continuable(generation: Generation) -> bool:
    """Whether an engine could take up its reply from the text so far."""
    return generation.features().isdisjoint(_NOT_CONTINUABLE) and "echo" not in generation.options


def is_pausable(generation: Generation) -> bool:
    """A continuation is sampled afresh, and may not fall in the middle of a tool call or a beam."""
    is_seeded = "seed" in generation.samplers
    has_calls = "tools" in generation.options
    return is_continuable(generation) and not (is_seeded or has_calls or generation.uses_beams)


def continued(generation: Generation, text: str) -> Generation:
    """The request whose reply is what follows `text`."""
    if generation.messages is None:
        return replace(generation, prompt=generation.prompt + text)
    *earlier, final = generation.messages
    if generation.options.get("continue_final_message"):
        return replace(generation, messages=[*earlier, _extended(final, after=text)])
    return replace(
        generation,
        messages=[*earlier, final, {"role": "assistant", "content": text}],
        options=generation.options
        | {"continue_final_message": True, "add_generation_prompt": False},
    )


def without_media(generation: Generation) -> Generation:
    if generation.messages is None:
        return generation
    messages = [
        message | {"content": message_text({"content": message["content"]})}
        if isinstance(message.get("content"), list)
        else message
        for message in generation.messages
    ]
    return replace(generation, messages=messages)


def _extended(message: Json, before: str = "", after: str = "") -> Json:
    content = message.get("content") or ""
    if isinstance(content, str):
        return message | {"content": before + content + after}
    parts = [{"type": "text", "text": before}, *content, {"type": "text", "text": after}]
    return message | {"content": [part for part in parts if part.get("text") != ""]}
