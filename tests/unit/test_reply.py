"""A reply is the same however its text is split, and whichever backends make it."""

import json
from collections import defaultdict
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_server.errors import MALFORMED, BackendError
from llm_server.events import (
    Logprobs,
    PartDelta,
    PartEnd,
    PartStart,
    Reasoning,
    Text,
    ToolCall,
    Usage,
)
from llm_server.generation import Delta, Generation
from llm_server.generation_options import Options
from llm_server.text.reply import Reply
from tests.support.properties import cuts, seeded, split

texts = st.text("ab\n", max_size=24)
stop_lists = st.lists(st.text("ab\n", min_size=2, max_size=5), max_size=3).map(tuple)


class Reader:
    """A client that rebuilds each choice from the events, and insists that they are well formed."""

    def __init__(self, reply):
        self.reply = reply
        self.parts = defaultdict(list)
        self.logprobs = defaultdict(list)
        self._open = {}

    def add(self, *deltas):
        for delta in deltas:
            self.reply.add(delta)
            self._read()
        return self

    def finish(self):
        result = self.reply.finish()
        self._read()
        assert not self._open
        assert [it.parts for it in result.choices] == [
            self.parts[it.index] for it in result.choices
        ]
        return result

    def _read(self):
        for event in self.reply.new_pieces:
            parts = self.parts[event.choice]
            if isinstance(event, PartDelta | Logprobs) and event.logprobs:
                self.logprobs[event.choice] += event.logprobs["content"]
            match event:
                case PartStart(at, part, choice):
                    assert (at, choice in self._open) == (len(parts), False)
                    self._open[choice] = (replace(part), [])
                case PartDelta(at, _, text, choice):
                    assert (at, bool(text)) == (len(parts), True)
                    self._open[choice][1].append(text)
                case PartEnd(at, part, choice):
                    start, pieces = self._open.pop(choice)
                    field = "arguments" if isinstance(part, ToolCall) else "text"
                    assert (at, part) == (len(parts), replace(start, **{field: "".join(pieces)}))
                    parts.append(part)


def reader(prompt="P", max_tokens=999, **fields):
    reply = Reply(Generation(prompt, max_tokens=max_tokens, **fields))
    reply.begin_attempt()
    return Reader(reply)


def until_stop(text, stops):
    at = min((text.find(stop) for stop in stops if stop in text), default=None)
    return text[:at], at is not None


def interleaved(lists, random):
    turns = [at for at, items in enumerate(lists) for _ in items]
    random.shuffle(turns)
    iterators = [iter(items) for items in lists]
    return [next(iterators[at]) for at in turns]


def call(index=None, id=None, name=None, arguments=None, **extra):
    function = {"name": name, "arguments": arguments}
    return Delta(
        "", extra={"tool_calls": [{"index": index, "id": id, "function": function, **extra}]}
    )


@seeded
@given(st.lists(st.tuples(texts, cuts), min_size=1, max_size=3), stop_lists, st.randoms())
def test_each_choice_ends_at_its_own_first_stop_string(choices, stops, random):
    client = reader(n=len(choices), stop=stops)
    deltas = [
        [
            *(Delta(piece, index) for piece in split(text, at)),
            Delta("", index, finish_reason="length"),
        ]
        for index, (text, at) in enumerate(choices)
    ]

    result = client.add(*interleaved(deltas, random)).finish()

    assert client.reply.has_ended
    for choice, (text, _) in zip(result.choices, choices, strict=True):
        wanted, stopped = until_stop(text, stops)
        assert (choice.text, choice.reason) == (wanted, "stop" if stopped else "length")
        assert (choice.stop_string in stops) == stopped
        assert text.startswith(wanted + (choice.stop_string or ""))


@seeded
@given(texts, cuts, cuts, stop_lists, st.lists(st.booleans(), min_size=1, max_size=3))
def test_attempts_join_with_no_gap_or_repeat_and_are_counted_once(
    text, at, breaks, stops, reporting
):
    tokens = [it[n : n + 7] for it in split(text, at) for n in range(0, len(it), 7)]  # one a chunk
    client = reader(stop=stops)
    reply, made = client.reply, []

    for number, leg in enumerate(split(tokens, breaks)):
        assert reply.begin_attempt() == 999 - len(made)
        assert "".join(part.text for part in reply.written()) == "".join(made)
        prompt_tokens = 7 + len(made)
        for count, token in enumerate(leg, 1):
            usage = {"prompt_tokens": prompt_tokens, "completion_tokens": count}
            made.append(token)
            client.add(Delta(token, usage=usage if reporting[number % len(reporting)] else None))
        if reply.has_ended:
            break
    else:
        client.add(Delta("", finish_reason="length"))
    result = client.finish()

    assert result.choices[0].text == until_stop(text, stops)[0]
    assert result.usage.output == len(made)
    assert result.usage.input == 7 if made and all(reporting) else result.usage.input in (1, 7)


@seeded
@given(st.lists(st.tuples(texts, cuts), min_size=1, max_size=4), texts, cuts, st.randoms())
def test_parallel_calls_come_out_whole_and_in_turn(calls, thought, at, random):
    wanted = {
        f"id{n}": (f"f{n}", json.dumps({"a": {text: 1}})) for n, (text, _) in enumerate(calls)
    }
    streams = [
        [call(n, id, name), *(call(n, arguments=piece) for piece in split(arguments, calls[n][1]))]
        for n, (id, (name, arguments)) in enumerate(wanted.items())
    ]
    thinking = [Delta("", extra={"reasoning": piece}) for piece in split(thought, at)]

    client = reader().add(*thinking, *interleaved([*streams, [Delta("On it.")]], random))

    parts = client.finish().choices[0].parts
    made = [part for part in parts if isinstance(part, ToolCall)]
    assert {it.id: (it.name, it.arguments) for it in made} == wanted
    assert [it.number for it in made] == list(range(len(calls)))
    assert [it for it in parts if it not in made] == [Reasoning(thought)] * bool(thought) + [
        Text("On it.")
    ]


@seeded
@given(texts, cuts, stop_lists)
def test_streamed_logprobs_add_up_to_the_whole(text, at, stops):
    client = reader(stop=stops)

    client.add(*(Delta(piece, logprobs={"content": [piece]}) for piece in split(text, at)))

    assert client.finish().choices[0].logprobs == {"content": client.logprobs[0]}


def test_a_call_streams_as_soon_as_the_one_before_it_is_whole():
    client = reader().add(call(0, "a", "f", '{"x"'), call(1, "b", "g", '{"y"'))
    assert client.parts[0] == []

    client.add(call(0, arguments=":1}"))

    assert [type(event) for event in client.reply.new_pieces] == [
        PartStart,
        PartDelta,
        PartEnd,
    ]


@pytest.mark.parametrize(
    ("deltas", "wanted"),
    [
        ([call(0, "a", "tide", "{}"), call(0, "b", "tide", "{}")], [("tide", "{}")] * 2),
        ([call(None, "a", "tide", "{}"), call(None, "b", "tide", "{}")], [("tide", "{}")] * 2),
        ([call(3, None, "f", "{}"), call(7, None, "g", "{}")], [("f", "{}"), ("g", "{}")]),
        ([call(0, "a", "f", "{}"), call(1, "a", "g", "{}")], [("f", "{}"), ("g", "{}")]),
        ([call(0, "a", "ti"), call(0, None, "de"), call(0, None, None, "{}")], [("tide", "{}")]),
        ([call(0, "a", "f", "{"), call(0, "a", "f", "}")], [("f", "{}")]),
        ([call(0, "a", "f", "{"), call(0, "b", None, "}")], [("f", "{}")]),
        ([call(0, "a", "f", {"x": 1})], [("f", '{"x":1}')]),
        ([call(0, "a", "f"), call(1, "b", "g")], [("f", "{}"), ("g", "{}")]),
    ],
)
def test_calls_are_told_apart_however_the_engine_marks_them(deltas, wanted):
    calls = reader().add(*deltas, Delta("", finish_reason="tool_calls")).finish().choices[0].parts

    assert [(it.name, it.arguments) for it in calls] == wanted
    assert [it.number for it in calls] == list(range(len(wanted)))
    assert len({it.id for it in calls if it.id}) == len(wanted)


def test_a_stop_string_that_the_engine_removed_is_kept_if_it_is_named():
    endings = [Delta("Hi", finish_reason="stop", stop_string=named) for named in ("\n", 50256)]

    found = [reader(stop=("\n",)).add(it).finish().choices[0].stop_string for it in endings]

    assert found == ["\n", None]


def test_usage_details_are_read_and_kept():
    details = {
        "prompt_tokens_details": {"cached_tokens": 4, "audio_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 2},
    }
    usage = {"prompt_tokens": 9, "completion_tokens": 3, **details}

    assert reader().add(Delta("a", usage=usage)).finish().usage == Usage(9, 3, 4, 2, details)


def test_a_failed_reply_releases_its_text_and_leaves_its_part_open():
    reply = reader(stop=("ab",)).add(Delta("xa")).reply

    assert reply.finish(failed=True).choices[0].text == "xa"
    assert reply.new_pieces == [PartDelta(0, Text(), "a")]


@pytest.mark.parametrize(
    "delta",
    [
        Delta(7),
        Delta("a", index=1),
        Delta("", extra={"reasoning": ["a"]}),
        Delta("", extra={"tool_calls": [7]}),
        Delta("a", logprobs={"content": 7}),
        call(0, "a", 7),
    ],
)
def test_a_piece_of_the_wrong_shape_is_refused_and_the_reply_can_still_end(delta):
    reply = reader().add(Delta("So far")).reply

    with pytest.raises((BackendError, *MALFORMED)):
        reply.add(delta)

    assert reply.finish(failed=True).choices[0].text.startswith("So far")


def test_an_echoed_prompt_is_not_cut_at_a_stop_string():
    client = reader("Q: one\nA:", stop=("\n",), options=Options(echo=True))

    client.add(Delta("Q: one\nA: two", finish_reason="stop"))

    assert client.reply.text == "Q: one\nA: two"
