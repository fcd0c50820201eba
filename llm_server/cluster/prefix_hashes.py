"""Recognises the next turn of a conversation, so that it can go where its prefix is cached.

A prefix hash covers the client and the prompt up to some point. The queue remembers a request's
backend under its longest hash only, which the next turn has among its last ones. A system prompt
that many chats share is never a longest prefix, so it draws none of them to one backend.

A client that drops old turns changes every prefix. So there are suffix hashes too, which cover only
the text just before some point. That point is chosen by the text, not by its offset.
"""

from itertools import islice
from zlib import crc32

import orjson

from llm_server.generation import Generation

_MAX_HASHES = 24
_BLOCK_BYTES = 256
_TELLING_BYTES = 64  # a shorter message, such as "go on", says little without the one before it
_ODD_OR_EVEN = bytes(byte & 1 for byte in range(256))
_ANCHOR = bytes([0, 1, 1, 0, 1, 0, 0])  # falls about every 128 bytes, in any language
_TAIL_BYTES = 8192


def prefix_hashes(client: str, generation: Generation) -> list[str]:
    """Returns the hashes of the prompt's prefixes, longest first."""
    if generation.messages is not None:
        pieces = _messages(generation)
    else:
        text = "".join(generation.texts()).encode()
        cuts = _cut_points(text)
        pieces = [text[start:end] for start, end in zip([0, *cuts], cuts, strict=False)]
    checksum = _seed(client, generation)
    checksums = [checksum := crc32(piece, checksum) for piece in pieces]
    return [f"{digest:x}" for digest in reversed(checksums[-2 * _MAX_HASHES :])]


def suffix_hashes(client: str, generation: Generation) -> list[str]:
    """Returns hashes of the prompt's last passages. The queue remembers only the first."""
    if generation.messages is not None:
        messages = [text[-_BLOCK_BYTES:] for text in _messages(generation)[-_MAX_HASHES:]]
        pairs = zip([b"", *messages], messages, strict=False)
        endings = [text if len(text) >= _TELLING_BYTES else before + text for before, text in pairs]
        endings.reverse()
    else:
        tail = "".join(generation.texts())[-_TAIL_BYTES:].encode()
        lines, anchors = _last(tail, b"\n"), _last(tail.translate(_ODD_OR_EVEN), _ANCHOR)
        has_lines = lines and len(tail) - lines[0] < 4 * _BLOCK_BYTES
        cuts = lines + anchors if has_lines else anchors + lines
        endings = [tail[cut - _BLOCK_BYTES : cut] for cut in cuts if cut >= _BLOCK_BYTES]
    seed = _seed(client, generation)
    return [f"{crc32(ending, seed):x}" for ending in endings]


def prefix_profile(generation: Generation) -> str:
    """Returns checksums of 8 to 16 evenly spaced prefixes, three digits each, after two digits for
    the spacing. As far as two prompts' profiles agree, they share a cached prefix."""
    text = memoryview("".join(generation.texts()).encode())
    scale = (len(text) // 16).bit_length()
    step, checksum = 1 << scale, 0
    checksums = [
        checksum := crc32(text[at : at + step], checksum) for at in range(0, len(text), step)
    ]
    return f"{scale:02x}" + "".join([f"{value & 0xFFF:03x}" for value in checksums])


def session_hash(client: str, generation: Generation, session_id: str) -> str:
    return (
        f"s{crc32(session_id.encode(errors='replace'), _seed(client, generation)):x}"
        if session_id
        else ""
    )


def opening_of(client: str, generation: Generation) -> tuple[str, float]:
    """Returns a hash of a chat's tools and system message, and their share of its prompt."""
    messages, tools = generation.messages, generation.options.offered_tools
    if not messages or messages[0]["role"] != "system":
        return "", 0
    opening = orjson.dumps([tools, messages[0]])
    size = len(opening) + sum(map(len, islice(generation.texts(), 1, None)))
    return f"{crc32(opening, _seed(client, generation)):x}", len(opening) / size


def _seed(client: str, generation: Generation) -> int:
    return crc32(f"{client} {generation.model}".encode())


def _messages(generation: Generation) -> list[bytes]:
    """Leaves out closing instructions, which will stand elsewhere in the next turn."""
    texts = [text.encode() for text in generation.texts()]
    roles = [message["role"] for message in generation.messages or ()]
    while len(texts) > 1 and roles[len(texts) - 1] == "system":
        texts.pop()
    return texts


def _cut_points(text: bytes) -> list[int]:
    """Cuts at the last line ends, since the next turn rewrites a raw prompt's final line, and at
    fixed offsets for text that has few lines."""
    cuts = {*range(_BLOCK_BYTES, len(text), _BLOCK_BYTES)[-_MAX_HASHES:], *_last(text, b"\n")}
    return sorted(cuts) or [len(text)]


def _last(text: bytes, wanted: bytes) -> list[int]:
    """Returns the last offsets of `wanted`, from the end backwards."""
    places = [len(text)]
    while len(places) <= _MAX_HASHES and (at := text.rfind(wanted, 0, places[-1])) > 0:
        places.append(at)
    return places[1:]
