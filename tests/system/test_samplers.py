"""A sampler reaches the engine under its name and in its range, whatever the client called it."""

import contextlib

import pytest

from tests.support.clients import APIS, generate, wait_until
from tests.support.engine import FLAVOURS, Engine, faults
from tests.support.sharing import serving

pytestmark = pytest.mark.xdist_group("samplers")

LENGTHS = {"max_tokens", "max_new_tokens", "num_predict"}
NOT_SAMPLERS = {"model", "prompt", "messages", "stream", "stream_options", "cache_salt", *LENGTHS}


@pytest.fixture(scope="module")
def engines():
    """Each mode serves a model of its own name."""
    with contextlib.ExitStack() as stack:
        yield {mode: stack.enter_context(Engine(mode, model=mode)) for mode in FLAVOURS}


@pytest.fixture(scope="module")
def server(engines):
    with serving(*(engine.entry(model=mode) for mode, engine in engines.items())) as server:
        wait_until(lambda: len(server.get("/v1/models").json()["data"]) == len(engines))
        yield server


@pytest.fixture
def sent(server, engines):
    """The samplers that a mode's engine gets for these fields."""

    def sent(mode, api="kobold", **fields):
        result = generate(server, api, model=mode, **fields)
        assert result.text.startswith(" w0"), result
        body = engines[mode].last.body
        return {k: v for k, v in body.get("options", body).items() if k not in NOT_SAMPLERS}

    return sent


@pytest.mark.parametrize(
    ("mode", "fields", "expected"),
    [
        ("vllm", {"rep_pen": 1.2}, {"repetition_penalty": 1.2}),
        ("vllm", {"ban_eos_token": True}, {"ignore_eos": True}),
        ("vllm", {"use_default_badwordsids": True}, {"ignore_eos": True}),
        ("vllm", {"banned_tokens": ["shiver"]}, {"bad_words": ["shiver"]}),
        ("vllm", {"custom_token_bans": "7,8"}, {"logit_bias": {"7": -100, "8": -100}}),
        ("vllm", {"grammar": "root ::= x"}, {"structured_outputs": {"grammar": "root ::= x"}}),
        ("vllm", {"num_beams": 3}, {"use_beam_search": True, "n": 3}),
        ("vllm", {"num_beams": 500}, {"use_beam_search": True, "n": 8}),
        ("vllm", {"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ("llamacpp", {"rep_pen": 1.2}, {"repeat_penalty": 1.2}),
        ("llamacpp", {"rep_pen_range": 360}, {"repeat_last_n": 360}),
        ("llamacpp", {"typical": 0.9, "nsigma": 1}, {"typical_p": 0.9, "top_n_sigma": 1}),
        ("llamacpp", {"dry_sequence_breakers": '["*"]'}, {"dry_sequence_breakers": ["*"]}),
        ("ollama", {"rep_pen": 1.2, "min_p": 0.1}, {"repeat_penalty": 1.2, "min_p": 0.1}),
        ("ollama", {"rep_pen_range": 360, "top_k": 40}, {"repeat_last_n": 360, "top_k": 40}),
        ("sglang", {"rep_pen": 1.2, "min_p": 0.1}, {"repetition_penalty": 1.2, "min_p": 0.1}),
        ("tabbyapi", {"typical_p": 0.9, "mirostat": 2}, {"typical": 0.9, "mirostat_mode": 2}),
        ("tabbyapi", {"dry_penalty_last_n": 99}, {"dry_range": 99}),
        ("koboldcpp", {"top_n_sigma": 1, "repeat_last_n": 9}, {"nsigma": 1, "rep_pen_range": 9}),
        ("koboldcpp", {"ignore_eos": True, "top_a": 0.2}, {"ban_eos_token": True, "top_a": 0.2}),
        ("oobabooga", {"ignore_eos": True}, {"ban_eos_token": True}),
        ("oobabooga", {"mirostat": 2, "tfs_z": 0.9}, {"mirostat_mode": 2, "tfs": 0.9}),
        ("openai", {"temp": 0.5, "sampler_seed": 7}, {"temperature": 0.5, "seed": 7}),
    ],
)
def test_a_sampler_is_renamed_for_the_engine(sent, mode, fields, expected):
    assert sent(mode, **fields) == expected


@pytest.mark.parametrize(
    ("mode", "fields", "expected"),
    [
        ("vllm", {"top_k": 0, "seed": -1, "grammar": "", "logit_bias": {}}, {"top_k": -1}),
        ("vllm", {"temperature": 3, "top_p": 0}, {"temperature": 2, "top_p": 1e-6}),
        ("vllm", {"rep_pen": 0, "min_length": 99}, {"repetition_penalty": 1, "min_tokens": 5}),
        ("vllm", {"top_k": 40.0, "min_p": "0.1"}, {"top_k": 40, "min_p": 0.1}),
        ("llamacpp", {"temperature": 3, "top_k": -1}, {"temperature": 3, "top_k": 0}),
        ("sglang", {"top_k": 0, "rep_pen": 3}, {"top_k": -1, "repetition_penalty": 2}),
        ("tabbyapi", {"presence_penalty": -1, "seed": 7}, {"presence_penalty": 0}),
        ("koboldcpp", {"rep_pen": 0.5}, {"repetition_penalty": 1}),
        ("openai", {"presence_penalty": 5}, {"presence_penalty": 2}),
        (
            "vllm-legacy",
            {"temperature": 0, "top_k": 40},
            {"temperature": 0, "top_p": 1, "top_k": -1},
        ),
        ("oobabooga", {"temperature": 0}, {"do_sample": False, "temperature": 1}),
    ],
)
def test_off_and_out_of_range_become_the_nearest_that_the_engine_takes(
    sent, mode, fields, expected
):
    assert sent(mode, **fields) == expected


def test_what_an_engine_lacks_is_left_out(sent):
    for mode in ("openai", "hosted", "vllm-legacy"):
        assert sent(mode, min_p=0.1, rep_pen=1.1, mirostat=2, sampler_order=[6, 0]) == {}


@pytest.mark.parametrize("mode", ["sglang", "tabbyapi"])
def test_samplers_and_the_templates_options_reach_sglang_and_tabbyapi(sent, mode):
    fields = {"top_k": 40, "min_p": 0.1, "add_generation_prompt": False}
    fields["chat_template_kwargs"] = {"enable_thinking": False, "thinking": False}

    assert fields.items() <= sent(mode, "chat", path="/v1/chat/completions", **fields).items()


def test_long_lists_are_cut_to_what_vllm_has_room_for(sent):
    ids = list(range(2000))

    samplers = sent("vllm", custom_token_bans=ids, stop_token_ids=ids, banned_tokens=["ab"] * 99)

    sizes = {name: len(value) for name, value in samplers.items()}
    assert sizes == {"logit_bias": 1024, "stop_token_ids": 128, "bad_words": 64}
    assert len(sent("vllm", banned_tokens=["a" * 100] * 9)["bad_words"]) == 5


@pytest.mark.parametrize(
    ("reason", "kept"),
    [
        ("token_id(s) [7] in logit_bias contain out-of-vocab token ids.", {"top_k", "min_p"}),
        ("min_p and logit_bias are not yet supported with speculative decoding.", {"top_k"}),
    ],
)
def test_samplers_that_only_this_vllm_refuses_are_dropped(sent, engines, reason, kept):
    engines["vllm"].fail(faults.ErrorEvent(0, reason, 400), times=1)

    assert sent("vllm", top_k=5, min_p=0.1, logit_bias={"7": 1}).keys() == kept


@pytest.mark.parametrize("api", APIS)
def test_every_api_takes_every_clients_names(sent, engines, api):
    samplers = sent("vllm", api, rep_pen=1.2, stopping_strings=["A:"], stop_sequence=["B:"])

    assert (samplers["repetition_penalty"], sorted(samplers["stop"])) == (1.2, ["A:", "B:"])


def test_max_tokens_wins_over_the_other_lengths(server, engines):
    lengths = {"max_length": 7, "max_new_tokens": 8, "max_tokens": 3, "n_predict": 9}

    reply = server.post("/vllm/api/v1/generate", {"prompt": "Hi"} | lengths).json()

    assert reply["results"][0]["completion_tokens"] == 3


@pytest.mark.parametrize("api", APIS)
def test_a_value_of_the_wrong_type_is_named_as_the_client_named_it(server, api):
    wrong = {"rep_pen": "high", "top_k": [1], "temperature": True, "ban_eos_token": "maybe"}
    for name, value in (wrong | {"stopping_strings": 7, "logit_bias": "x"}).items():
        result = generate(server, api, **{name: value})

        assert result.status == (101 if api == "websocket" else 400)
        assert f"The field {name} " in result.shown
