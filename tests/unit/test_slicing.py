"""Every slice of a prompt is a request that a template takes, and a start of the next."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from llm_server.generation import Generation
from llm_server.generation_options import JsonOutput, Options, Tools
from llm_server.messages import message_text
from llm_server.text.slicing import prompt_starts
from tests.support.properties import seeded

CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
texts = st.text("ab ", min_size=1, max_size=200)
contents = texts | st.lists(texts.map(lambda text: {"type": "text", "text": text}), min_size=1)
rounds = st.one_of(
    st.tuples(texts, contents).map(
        lambda it: [{"role": "assistant", "content": it[0]}, {"role": "user", "content": it[1]}]
    ),
    contents.map(
        lambda it: [
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": it},
        ]
    ),
)


def rendered(messages):
    closed = messages[:-1] if messages[-1] == {"role": "user", "content": "."} else messages
    return "".join(f"<{message['role']}>{message_text(message)}" for message in closed)


@seeded
@given(texts, texts, st.lists(rounds, max_size=6), st.floats(0, 0.5), st.booleans())
def test_a_chats_slices_grow_towards_it(system, task, history, first, has_tools):
    chat = [{"role": "system", "content": system}, {"role": "user", "content": task}]
    chat += [message for pair in history for message in pair]
    tools = Tools([{"function": {"name": "f"}}], "required") if has_tools else None
    whole = Generation(messages=chat, n=2, options=Options(tools, JsonOutput()), cache_salt="s")

    starts = list(prompt_starts(whole, first, 0.1))

    assert starts
    for start, following in pairwise([*starts, whole]):
        assert rendered(following.messages).startswith(rendered(start.messages))
        assert start.messages[-1]["role"] in ("user", "tool")
        assert (start.max_tokens, start.choices, start.cache_salt) == (1, 1, "s")
        assert start.features() == ({"tools"} if has_tools else set())


def test_a_raw_prompts_slices_begin_where_its_cache_ends():
    starts = prompt_starts(Generation("b" * 60, memory="a" * 40), 0.25, 0.25)

    assert [start.prompt for start in starts] == ["a" * 40 + "b" * 10, "a" * 40 + "b" * 35]
