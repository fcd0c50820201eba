"""What passes between an OpenAI client and the engine, and what does not."""

import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.clients import OPENAI_APIS, PATHS, generate, row_of
from tests.support.engine import tokenizer, words
from tests.support.sharing import shared_server

pytestmark = pytest.mark.xdist_group("openai")
engine, server = shared_server(max_choices=4, max_new_tokens=100)

HI = [{"role": "user", "content": "Hi"}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA", "detail": "low"}}
TOOLS = [{"type": "function", "function": {"name": "clock", "parameters": {"type": "object"}}}]


def text(content):
    return {"type": "text", "text": content}


def call_delta(index, arguments, name=None):
    piece = {"index": index, "function": {"arguments": arguments}}
    if name:
        piece |= {"id": f"call-{name}", "type": "function"}
        piece["function"]["name"] = name
    return {"tool_calls": [piece]}


@pytest.fixture(params=["blocking", "streamed"])
def chat(request, server):
    """Returns the whole completion either way, as the SDK puts it together."""
    completions = server.openai().chat.completions

    def create(messages=HI, **fields):
        fields = {"model": "test-model", "messages": messages, "max_tokens": 20} | fields
        if request.param == "blocking":
            return completions.create(**fields)
        state = ChatCompletionStreamState()
        usage = {"include_usage": True}
        for chunk in completions.create(stream=True, stream_options=usage, **fields):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return create


def test_content_parts_arrive_in_order_and_are_counted_and_logged(server, engine):
    messages = [
        {"role": "system", "content": [text("Be brief."), text("Be kind.")]},
        {"role": "user", "name": "Sam", "content": [text("What is"), IMAGE, text("this?")]},
    ]

    result = generate(server, "chat", messages=messages)

    row = row_of(server, result)
    assert engine.last.body["messages"] == messages
    assert row["prompt_tokens"] == result.usage["prompt_tokens"] == tokenizer.count_chat(messages)
    assert all(part in row["prompt"] for part in ("Be brief.", "Be kind.", "What is", "this?"))
    assert "base64" not in row["prompt"]


def test_two_interleaved_tool_calls_are_rebuilt(chat, engine):
    engine.reply(
        call_delta(0, "", "clock"),
        call_delta(1, '{"port":', "tide"),
        call_delta(0, '{"zone":'),
        call_delta(1, '"Brest"}'),
        call_delta(0, '"UTC"}'),
    )

    (choice,) = chat(tools=TOOLS, tool_choice="auto", parallel_tool_calls=True).choices

    calls = [(it.id, it.function.name, it.function.arguments) for it in choice.message.tool_calls]
    assert calls == [
        ("call-clock", "clock", '{"zone":"UTC"}'),
        ("call-tide", "tide", '{"port":"Brest"}'),
    ]
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert engine.last.body["tools"] == TOOLS


def test_a_tools_result_goes_back_as_it_is(chat, engine):
    call = {"id": "c1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    messages = [
        *HI,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "noon"},
    ]

    chat(messages)

    assert engine.last.body["messages"] == messages


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_stays_apart_from_the_answer(chat, engine, name):
    engine.reply({name: "Let me"}, {name: " think."}, "Noon.")

    reply = chat(reasoning_effort="low")

    message = reply.choices[0].message
    assert (getattr(message, name), message.content) == ("Let me think.", "Noon.")
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 3)
    assert engine.last.body["reasoning_effort"] == "low"


def test_several_replies_each_have_their_logprobs(chat):
    reply = chat(n=2, max_tokens=3, logprobs=True, top_logprobs=2)

    assert ([it.index for it in reply.choices], reply.usage.completion_tokens) == ([0, 1], 6)
    for choice in reply.choices:
        assert (choice.message.content, choice.finish_reason) == (words(3), "length")
        assert "".join(entry.token for entry in choice.logprobs.content) == words(3)
        assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}


def test_a_response_format_and_the_engines_own_samplers_pass(chat, engine):
    schema = {"name": "answer", "schema": {"type": "object"}, "strict": True}
    fields = {"response_format": {"type": "json_schema", "json_schema": schema}, "seed": 7}
    extra = {"top_k": 40, "min_p": 0.05, "chat_template_kwargs": {"style": "terse"}}

    chat(**fields, extra_body=extra)

    assert engine.last.body.items() >= (fields | extra).items()


def test_a_list_of_prompts_gets_a_choice_for_each(server):
    completions = server.openai().completions
    fields = {"model": "any", "prompt": ["One", "Two"], "max_tokens": 2, "echo": True}

    reply = completions.create(**fields, logprobs=1)

    assert [choice.text for choice in reply.choices] == ["One" + words(2), "Two" + words(2)]
    assert reply.choices[1].logprobs.tokens == [" w0", " w1"]


def test_the_sdk_reads_a_streamed_completion(server):
    # Its type for these chunks forbids the null finish_reason that OpenAI itself sends.
    client = server.openai().copy(_extra_kwargs={"_strict_response_validation": False})

    chunks = list(client.completions.create(model="any", prompt="Hi", max_tokens=3, stream=True))

    assert "".join(chunk.choices[0].text for chunk in chunks) == words(3)
    assert [chunk.choices[0].finish_reason for chunk in chunks][-2:] == [None, "length"]


@pytest.mark.parametrize("api", ["kobold", "chat", "completions"])
def test_null_fields_are_as_if_left_out(server, engine, api):
    body = {"messages": HI} if api == "chat" else {"prompt": "Hi"}
    nulls = dict.fromkeys(("stop", "max_tokens", "temperature", "tools", "stream", "n", "model"))

    for sent in (body, body | nulls):
        assert server.post(PATHS[api], sent).json()

    without, with_nulls = engine.generations
    assert with_nulls.body == without.body


@pytest.mark.parametrize("api", OPENAI_APIS)
def test_only_allowed_fields_reach_the_engine(server, engine, api):
    smuggled = {
        "priority": -100,
        "best_of": 3,
        "chat_template": "{{ 1 }}",
        "logits_processors": ["x"],
        "prompt_logprobs": 20,
        "n_predict": 9999,
        "kv_transfer_params": {},
    }

    assert generate(server, api, max_tokens=9999, **smuggled).text == words(100)

    assert not engine.last.body.keys() & smuggled.keys()


@pytest.mark.parametrize(
    ("fields", "culprit"),
    [
        ({"n": 5}, "n"),
        ({"best_of": 5}, "best_of"),
        ({"prompt": ["Hi"] * 5}, "prompt"),
        ({"prompt": ["Hi"] * 3, "n": 2}, "prompt"),
    ],
)
def test_more_replies_than_the_cap_are_refused(server, engine, fields, culprit):
    result = generate(server, "completions", **fields)

    assert (result.status, result.body["error"]["param"]) == (400, culprit)
    assert "the limit is 4" in result.error
    assert not engine.generations


def show_image(server, url):
    part = {"type": "image_url", "image_url": {"url": url}}
    return generate(server, "chat", messages=[{"role": "user", "content": [text("See"), part]}])


def test_an_image_must_be_inline(server, engine, tmp_path):
    for url in (f"{engine.url}/cat.png", (tmp_path / "cat.png").as_uri()):
        result = show_image(server, url)
        assert (result.status, "must be a data: URL" in result.error) == (400, True)
    assert not engine.generations


def test_the_admin_may_allow_images_from_a_host(make_server, engine):
    server = make_server(engine, allowed_media_hosts=[f"127.0.0.1:{engine.port}"])

    assert show_image(server, f"{engine.url}/cat.png").status == 200
    assert f"{engine.url}/cat.png" in json.dumps(engine.last.body)
    assert show_image(server, f"{server.url}/{engine.url}/cat.png").status == 400


def test_replies_name_our_model_unless_the_admin_hides_it(server, make_server, engine):
    hiding = make_server(engine, openai_expose_our_model=False)

    for api in OPENAI_APIS:
        for node, name in ((server, "test-model"), (hiding, "gpt-4")):
            assert {it["model"] for it in generate(node, api, model="gpt-4").events} == {name}
