"""Rules that must hold for any input. The examples are the same on every run."""

import json
from ipaddress import ip_address

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_server.config.schema import Settings
from llm_server.errors import ContextTooLong, ServerError
from llm_server.generation import Generation
from llm_server.routes.http.body import validated
from llm_server.routes.http.callers import Addresses
from llm_server.routes.kobold.handler import KoboldFields
from llm_server.routes.openai.chat import ChatFields
from llm_server.routes.openai.completions import CompletionFields
from llm_server.text.fitting import fitted
from llm_server.text.openai_options import option_fields
from llm_server.text.stop_strings import StopFilter
from llm_server.wire.framing import DONE, LULL, json_records, sse_stream
from llm_server.wire.response_parser import ResponseParser
from tests.support.properties import cuts, parsed_body, seeded, split

DEFAULTS = Settings(trusted_proxies=["10.0.0.0/8"])

awkward_texts = st.lists(st.text('a "\\:\0\r\n\x85\u2028é🦙', max_size=6), max_size=6)
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.sampled_from([2**64, -1e19])
    | st.floats()
    | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3)
    ),
    max_leaves=6,
)


@seeded
@given(
    st.text("ab\n", max_size=30),
    st.lists(st.text("ab\n", min_size=1, max_size=6), min_size=1),
    cuts,
)
def test_the_stop_filter_agrees_with_a_search_of_the_whole_text(text, stops, at):
    stop_filter = StopFilter(tuple(stops))
    first = min((text.find(stop) for stop in stops if stop in text), default=None)

    passed = ""
    for piece in split(text, at):
        passed += stop_filter.feed(piece)
        assert not stop_filter.held or any(stop.startswith(stop_filter.held) for stop in stops)

    assert passed + stop_filter.flush() == text[:first]
    assert stop_filter.stopped == (first is not None)


@seeded
@given(awkward_texts, st.sampled_from(["\n\n", "\r\n\r\n", "\n: ping\n\n"]), cuts)
def test_events_survive_any_split_of_their_bytes(texts, gap, at):
    events = [{"text": text} for text in texts]
    lines = [json.dumps(event, ensure_ascii=False) for event in events]
    stream = "".join(f"data: {line}{gap}" for line in [*lines, "[DONE]"]).encode()

    assert [event for event in sse_stream(split(stream, at)) if event not in (LULL, DONE)] == events


@seeded
@given(awkward_texts, st.sampled_from("\0\n"), cuts)
def test_legacy_records_survive_any_split_of_their_bytes(texts, end, at):
    records = [{"text": [text]} for text in texts]
    stream = "".join(json.dumps(record, ensure_ascii=False) + end for record in records).encode()

    assert list(json_records(split(stream, at))) == records


@seeded
@given(
    st.lists(st.text("a0\r\n", min_size=1, max_size=40).map(str.encode), max_size=6),
    st.sampled_from([b"", b";name=value"]),
    st.sampled_from([b"", b"Trailer: 1\r\n"]),
    cuts,
)
def test_a_chunked_body_survives_any_split_and_is_read_to_its_end(chunks, extension, trailer, at):
    body = b"".join(b"%X%b\r\n%b\r\n" % (len(chunk), extension, chunk) for chunk in chunks)
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    *reads, last = filter(None, split(head + body + b"0\r\n" + trailer + b"\r\n", at))
    answer = ResponseParser()

    content = b"".join(map(answer.feed, reads))

    assert not answer.is_whole
    assert content + answer.feed(last) == b"".join(chunks)
    assert (answer.status, answer.is_whole, answer.keeps_alive) == (200, True, True)


def fit(*arguments, reserve):
    return fitted(*arguments, reserve).generation


def count(generation):
    """Uneven on purpose: a word is one token however long, an emoji three."""
    texts = list(generation.texts())
    words = sum(len(text.split()) + 3 * text.count("🦙") for text in texts)
    return words + 1 + 4 * len(generation.messages or ())


prose = st.lists(
    st.tuples(st.sampled_from(["a ", "extraordinarily ", "🦙", "\n"]), st.integers(1, 300)),
    max_size=5,
).map(lambda runs: "".join(word * times for word, times in runs))


@seeded
@given(prose.filter(bool), prose, st.integers(32, 600), st.integers(1, 900))
def test_a_trimmed_prompt_fits_and_keeps_its_end(prompt, memory, context, max_tokens):
    asked = Generation(prompt=prompt, memory=memory, max_tokens=max_tokens, trim=True)

    result = fit(asked, context, count, reserve=max_tokens)

    assert count(result) + result.max_tokens <= context
    assert result.max_tokens >= min(max_tokens, context // 2)
    assert result.prompt
    assert prompt.endswith(result.prompt)
    assert memory.endswith(result.memory)
    if count(Generation(prompt=memory)) <= context * 0.4 and len(memory) < context * 20:
        assert result.memory == memory


turns = st.sampled_from(
    [["system"], ["user"], ["user", "assistant"], ["user", "assistant", "tool"]]
)


@seeded
@given(st.lists(turns, min_size=1, max_size=30), st.integers(1, 30), st.integers(32, 400))
def test_a_trimmed_chat_fits_and_keeps_whole_turns(turn_list, length, context):
    roles = [role for turn in turn_list for role in turn]
    messages = [{"role": role, "content": "w " * length, "at": at} for at, role in enumerate(roles)]
    last_turn = max((at for at, role in enumerate(roles) if role == "user"), default=0)
    essential = [it for it in messages if it["role"] == "system" or it["at"] >= last_turn]
    asked = Generation(messages=messages, max_tokens=16, trim=True)

    if count(Generation(messages=essential)) >= context:
        with pytest.raises(ContextTooLong):
            fit(asked, context, count, reserve=16)
        return
    result = fit(asked, context, count, reserve=16)

    assert count(result) + result.max_tokens <= context
    assert all(message in result.messages for message in essential)
    kept = [message["at"] for message in result.messages]
    assert kept == sorted(kept)
    assert all(at - 1 in kept for at in kept if roles[at] == "tool")


outsiders = st.ip_addresses(v=4).filter(lambda ip: ip.packed[0] != 10).map(str)
proxies = st.ip_addresses(network="10.0.0.0/8").map(str)


@seeded
@given(st.text(), outsiders, st.lists(proxies), proxies)
def test_nothing_that_a_client_writes_changes_its_address(forged, client, hops, peer):
    through_proxies = {
        "REMOTE_ADDR": peer,
        "HTTP_X_FORWARDED_FOR": ", ".join([forged, client, *hops]),
    }
    direct = {"REMOTE_ADDR": client, "HTTP_X_FORWARDED_FOR": f"{forged}, {peer}"}

    assert Addresses().caller(through_proxies, DEFAULTS).address == client
    assert Addresses().caller(direct, DEFAULTS).address == client


@seeded
@given(st.text() | st.ip_addresses().map(lambda ip: f"[{ip}]:80"), proxies)
def test_a_caller_always_has_a_real_address(header, peer):
    caller = Addresses().caller({"REMOTE_ADDR": peer, "HTTP_X_FORWARDED_FOR": header}, DEFAULTS)

    assert str(ip_address(caller.address)) == caller.address


@pytest.mark.parametrize("fields", [KoboldFields, ChatFields, CompletionFields])
@seeded
@given(data=st.data())
def test_any_value_in_any_field_is_taken_or_refused_clearly(fields, data):
    names = st.sampled_from(sorted(fields.model_fields))
    body = {"prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}]}
    body |= data.draw(st.dictionaries(names, json_values, max_size=2))

    try:
        generation = validated(fields, parsed_body(json.dumps(body).encode())).generation(DEFAULTS)
    except ServerError as error:
        assert error.status == 400
        assert error.field or "JSON" in str(error)
    else:
        assert 0 <= generation.max_tokens <= DEFAULTS.max_new_tokens
        assert orjson.dumps([generation.samplers, option_fields(generation)])
