"""Recognises the next turn of a conversation, so that it can go where its prefix is cached.

A prefix hash covers the client and the prompt up to some point. The queue remembers a request's
backend under its longest hash only, which the next turn has among its last ones. A system prompt
that many chats share is never a longest prefix, so it draws none of them to one backend.

A client that drops old turns changes every prefix. So there are suffix hashes too, which cover only
the text just before some point. That point is chosen by the text, not by its offset.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from zlib import crc32

import orjson

from llm_server.generation import Generation
from llm_server.messages import Message

_MAX_HASHES = 24
_BLOCK_BYTES = 256
_TELLING_BYTES = 64  # a shorter message, such as "go on", says little without the one before it
_SMALL_SHARE = 1 / 16
_ODD_OR_EVEN = bytes(byte & 1 for byte in range(256))
_ANCHOR = bytes([0, 1, 1, 0, 1, 0, 0])  # falls about every 128 bytes, in any language
_TAIL_BYTES = 8192


class PromptHashes:
    def __init__(self, client: str, generation: Generation) -> None:
        self._generation = generation
        self._seed = crc32(f"{client} {generation.model}".encode())
        self._texts = list(map(str.encode, generation.texts()))
        self._text = b"".join(self._texts)
        self._messages = _lasting(generation.messages or (), self._texts)

    def prefixes(self) -> list[str]:
        """Returns the hashes of the prompt's prefixes, longest first."""
        ends = list(accumulate(map(len, self._messages))) or _cut_points(self._text)
        checksums = self._checksums(ends[-2 * _MAX_HASHES :], self._seed)
        return [f"{checksum:x}" for checksum in reversed(checksums)]

    def suffixes(self) -> list[str]:
        """Returns hashes of the prompt's last passages. The queue remembers only the first."""
        if self._messages:
            messages = [text[-_BLOCK_BYTES:] for text in self._messages[-_MAX_HASHES:]]
            pairs = zip([b"", *messages], messages, strict=False)
            endings = [
                text if len(text) >= _TELLING_BYTES else before + text for before, text in pairs
            ]
            endings.reverse()
        else:
            tail = self._text[-_TAIL_BYTES:]
            lines, anchors = _last(tail, b"\n"), _last(tail.translate(_ODD_OR_EVEN), _ANCHOR)
            has_lines = lines and len(tail) - lines[0] < 4 * _BLOCK_BYTES
            cuts = lines + anchors if has_lines else anchors + lines
            endings = [tail[cut - _BLOCK_BYTES : cut] for cut in cuts if cut >= _BLOCK_BYTES]
        return [f"{crc32(ending, self._seed):x}" for ending in endings]

    def profile(self) -> str:
        """Returns checksums of 8 to 16 evenly spaced prefixes, three digits each, after two digits
        for the spacing. As far as two prompts' profiles agree, they share a cached prefix."""
        step = 1 << (scale := (len(self._text) // 16).bit_length())
        checksums = self._checksums(range(step, len(self._text) + step, step), 0)
        return f"{scale:02x}" + "".join([f"{value & 0xFFF:03x}" for value in checksums])

    def session(self, session_id: str) -> str:
        return session_id and f"s{crc32(session_id.encode(errors='replace'), self._seed):x}"

    def opening(self) -> tuple[str, float]:
        """Returns a hash of a chat's tools and system message, and their share of its prompt."""
        messages = self._generation.messages
        if not messages or messages[0]["role"] != "system":
            return "", 0
        opening = orjson.dumps([self._generation.options.offered_tools, messages[0]])
        size = len(opening) + len(self._text) - len(self._texts[0])
        return f"{crc32(opening, self._seed):x}", len(opening) / size

    def _checksums(self, ends: Sequence[int], checksum: int) -> list[int]:
        text = memoryview(self._text)
        return [checksum := crc32(text[start:end], checksum) for start, end in pairwise([0, *ends])]


def _lasting(messages: Sequence[Message], texts: list[bytes]) -> list[bytes]:
    """Returns the texts of the messages that the next turn should have in the same place. Closing
    instructions will move. A short follow-up may be edited, or lose a reminder that a client
    added."""
    count = len(messages)
    while count > 1 and messages[count - 1]["role"] == "system":
        count -= 1
    if count and messages[count - 1]["role"] == "user":
        is_follow_up = {"user", "assistant"} <= {it["role"] for it in messages[: count - 1]}
        if is_follow_up and len(texts[count - 1]) < sum(map(len, texts[:count])) * _SMALL_SHARE:
            count -= 1
    return texts[:count]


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
