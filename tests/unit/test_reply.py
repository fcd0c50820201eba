"""A reply, put together from what the engine sends."""

from llm_server.generation import Delta, Generation
from llm_server.text.reply import Reply


def test_an_echoed_prompt_is_not_cut_at_a_stop_string():
    reply = Reply(Generation("Q: one\nA:", max_tokens=5, stop=("\n",), options={"echo": True}))

    reply.add(Delta("Q: one\nA: two", finish_reason="stop"))

    assert reply.text == "Q: one\nA: two"
