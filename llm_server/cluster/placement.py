"""Recognises the next turn of a conversation, so that it can go where its prefix is cached.

A mark is a checksum of the client and of the prompt up to some point. The queue remembers the
backend of each request under its deepest mark only, and the next turn, being longer, has that mark
among its last ones. A preset that many chats share is never a deepest mark, so it draws none of
them to one backend.
"""

from zlib import crc32

from llm_server.generation import Generation

_MARKS = 24
_BLOCK_BYTES = 256


def conversation_marks(client: str, generation: Generation) -> list[str]:
    """Deepest first."""
    if generation.messages is not None:
        pieces = [text.encode() for text in generation.texts()]
    else:
        text = "".join(generation.texts()).encode()
        cuts = _cut_points(text)
        pieces = [text[start:end] for start, end in zip([0, *cuts], cuts, strict=False)]
    checksum = crc32(f"{client} {generation.model}".encode())
    checksums = [checksum := crc32(piece, checksum) for piece in pieces]
    return [f"{mark:x}" for mark in reversed(checksums[-2 * _MARKS :])]


def _cut_points(text: bytes) -> list[int]:
    """The last line ends, since a raw prompt's final line is the one that the next turn rewrites,
    and fixed offsets for text with few lines or long turns."""
    cuts = set(range(_BLOCK_BYTES, len(text), _BLOCK_BYTES)[-_MARKS:])
    end = len(text)
    for _ in range(_MARKS):
        if (end := text.rfind(b"\n", 0, end)) <= 0:
            break
        cuts.add(end)
    return sorted(cuts) or [len(text)]
