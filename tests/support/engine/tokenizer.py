"""A reversible tokenizer with no vocabulary: a token's id is its bytes.

A token is a word of up to seven ASCII characters, or any one other character, with the blank
before it. That keeps ids below 2**63.
"""

import re

_TOKEN = re.compile(r" ?[!-~]{1,7}| ?[^ ]| ")


def split(text):
    return _TOKEN.findall(text)


def count(text):
    return len(split(text))


def encode(text):
    return [int.from_bytes(token.encode(errors="surrogatepass")) for token in split(text)]


def decode(ids):
    data = b"".join(id_.to_bytes((id_.bit_length() + 7) // 8 or 1) for id_ in ids)
    return data.decode(errors="replace")


def text_of(message):
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if part.get("type") == "text")


def apply_template(messages, continuing=False):
    """The prompt for a chat. With `continuing`, its last message is left open."""
    turns = "\n".join(f"{message.get('role')}:\n{text_of(message)}" for message in messages)
    return turns if continuing else f"{turns}\nassistant:\n"


def count_chat(messages):
    return count(apply_template(messages))
