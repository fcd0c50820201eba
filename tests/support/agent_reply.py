"""A reply that reasons, writes and calls two tools. It goes on from a prefill as engines do."""

from tests.support.dialects import call_piece

THOUGHTS = [f"t{number} " for number in range(8)]
WORDS = [f"w{number} " for number in range(6)]
PORTS = ("Oban", "Mallaig")
CALLS = [
    piece
    for index, port in enumerate(PORTS)
    for piece in (
        call_piece(index, "", "timetable"),
        call_piece(index, '{"port": '),
        call_piece(index, f'"{port}"}}'),
    )
]
REASONING, TEXT = "".join(THOUGHTS), "".join(WORDS)
TOKENS = len(THOUGHTS) + len(WORDS) + len(CALLS)


def script(body):
    last = body["messages"][-1]
    prefill = last if last["role"] == "assistant" else {}
    text, thought = prefill.get("content") or "", prefill.get("reasoning_content") or ""
    if not text:
        # Only llama.cpp goes on inside reasoning. The others close it, and cut it short.
        is_open = not prefill or "cache_salt" not in body  # vLLM gets a salt
        for piece in THOUGHTS[thought.count(" ") :] if is_open else ():
            yield {"reasoning_content": piece}
    yield from WORDS[text.count(" ") :]
    yield from CALLS if "tools" in body else ()
