"""Recognises the next turn of a conversation, so that it can go where its prefix is cached.

A mark is a checksum of the client and of the prompt up to some point. The queue remembers the
backend of each request under its deepest mark only, and the next turn, being longer, has that mark
among its last ones. A preset that many chats share is never a deepest mark, so it draws none of
them to one backend.

A client that drops old turns changes every such mark. So there are marks of endings too, which
cover only the text just before some point, chosen by the text itself and not by its offset.
"""

from zlib import crc32

from llm_server.generation import Generation

_MAX_HASHES = 24
_BLOCK_BYTES = 256
_TELLING_BYTES = 64  # a shorter message, such as "go on", says little without the one before it
_ODD_OR_EVEN = bytes(byte & 1 for byte in range(256))
_ANCHOR = bytes([0, 1, 1, 0, 1, 0, 0])  # falls about every 128 bytes, in any language
_TAIL_BYTES = 8192


def prefix_hashes(client: str, generation: Generation) -> list[str]:
    """Deepest first."""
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
    """The one to remember comes first."""
    if generation.messages is not None:
        messages = [text[-_BLOCK_BYTES:] for text in _messages(generation)[-_MAX_HASHES:]]
        pairs = zip([b"", *messages], messages, strict=False)
        endings = [it if len(it) >= _TELLING_BYTES else before + it for before, it in pairs][::-1]
    else:
        tail = "".join(generation.texts())[-_TAIL_BYTES:].encode()
        lines, anchors = _last(tail, b"\n"), _last(tail.translate(_ODD_OR_EVEN), _ANCHOR)
        has_lines = lines and len(tail) - lines[0] < 4 * _BLOCK_BYTES
        cuts = lines + anchors if has_lines else anchors + lines
        endings = [tail[cut - _BLOCK_BYTES : cut] for cut in cuts if cut >= _BLOCK_BYTES]
    seed = _seed(client, generation)
    return [f"{crc32(ending, seed):x}" for ending in endings]


def prefix_profile(generation: Generation) -> str:
    """Checksums of the prompt's start at 8 to 16 even steps, three digits each, after two for the
    size of a step. As far as two prompts' ladders agree, the one is cached for the other."""
    text = memoryview("".join(generation.texts()).encode())
    scale = (len(text) // 16).bit_length()
    step, checksum = 1 << scale, 0
    rungs = [checksum := crc32(text[at : at + step], checksum) for at in range(0, len(text), step)]
    return f"{scale:02x}" + "".join([f"{rung & 0xFFF:03x}" for rung in rungs])


def _seed(client: str, generation: Generation) -> int:
    return crc32(f"{client} {generation.model}".encode())


def _messages(generation: Generation) -> list[bytes]:
    """Without closing instructions, which will stand elsewhere in the next turn."""
    texts = [text.encode() for text in generation.texts()]
    roles = [message["role"] for message in generation.messages or ()]
    while len(texts) > 1 and roles[len(texts) - 1] == "system":
        texts.pop()
    return texts


def _cut_points(text: bytes) -> list[int]:
    """The last line ends, since a raw prompt's final line is the one that the next turn rewrites,
    and fixed offsets for text with few lines or long turns."""
    cuts = {*range(_BLOCK_BYTES, len(text), _BLOCK_BYTES)[-_MAX_HASHES:], *_last(text, b"\n")}
    return sorted(cuts) or [len(text)]


def _last(text: bytes, wanted: bytes) -> list[int]:
    """Where it stands, from the end back."""
    places = [len(text)]
    while len(places) <= _MAX_HASHES and (at := text.rfind(wanted, 0, places[-1])) > 0:
        places.append(at)
    return places[1:]
