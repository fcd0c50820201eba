"""Requests are shown to a moderation service before they take a slot."""

import pytest

from tests.support.clients import APIS, begin, generate, row_of
from tests.support.engine import Engine, Moderation, words
from tests.support.sharing import serving

pytestmark = pytest.mark.xdist_group("moderation")

SYSTEM = {"role": "system", "content": "Be brief."}


def user(content):
    return {"role": "user", "content": content}


@pytest.fixture(scope="module")
def engine():
    with Engine(system_must_be_first=True) as engine:
        yield engine


@pytest.fixture(scope="module")
def moderation():
    with Moderation() as moderation:
        yield moderation


@pytest.fixture(autouse=True)
def afresh(engine, moderation):
    engine.reset()
    moderation.requests.clear()


@pytest.fixture(scope="module")
def steering(engine, moderation):
    config = moderation.config(openai_org_name="Harbour Club", openai_moderation_timeout=20)
    with serving(engine, models={"test-model": {"system_prompt": "Ahoy."}}, **config) as server:
        yield server


@pytest.fixture(scope="module")
def blocking(engine, moderation):
    config = moderation.config(
        openai_moderation_action="block",
        openai_moderation_scan_last_n=2,
        openai_moderation_timeout=20,
    )
    with serving(engine, concurrent_gens=1, **config) as server:
        yield server


def test_the_last_messages_go_in_one_call(steering, engine, moderation):
    messages = [user("forbidden"), *(user(f"Line {number}") for number in range(5))]

    generate(steering, "chat", messages=messages)

    assert moderation.inputs == [[f"Line {number}" for number in range(5)]]
    assert moderation.requests[0].headers["authorization"] == "Bearer moderation-key"
    assert engine.last.body["messages"] == [{"role": "system", "content": "Ahoy."}, *messages]


@pytest.mark.parametrize(
    "opening",
    [[], [SYSTEM], [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}]],
    ids=["no system message", "system", "developer with parts"],
)
def test_steering_adds_an_instruction_where_a_strict_template_takes_it(steering, engine, opening):
    result = generate(steering, "chat", messages=[*opening, user("A forbidden thing")])

    system, last = engine.last.body["messages"]
    assert (result.text, system["role"], last) == (words(5), "system", user("A forbidden thing"))
    assert all(word in str(system) for word in ("Ahoy.", "Harbour Club", "violence"))
    assert ("Be brief." in str(system), "hate" in str(system)) == (bool(opening), False)


def test_a_clients_own_late_system_message_is_served_in_another_form(steering):
    assert generate(steering, "chat", messages=[user("Hi"), SYSTEM]).text == words(5)
    assert generate(steering, "chat").text == words(5)
    assert "WARNING backend" not in steering.log()


def test_steering_leaves_raw_prompts_alone(steering, moderation):
    assert generate(steering, "kobold", "forbidden").text == words(5)
    assert not moderation.requests


def test_blocking_refuses_on_every_api_without_waiting_for_a_slot(blocking, engine):
    gate = engine.hold()
    with begin(blocking):
        gate.wait()
        results = {api: generate(blocking, api, "A forbidden thing") for api in APIS}

    for api, result in results.items():
        assert result.status == (101 if api == "websocket" else 400)
        assert "flagged for: violence" in result.shown
        assert row_of(blocking, result)["outcome"] == "refused"
    assert engine.prompts == ["Hello"]


def test_a_raw_prompt_is_judged_by_its_end(blocking):
    filler = " and so on" * 500

    assert generate(blocking, prompt="forbidden" + filler).status == 200
    assert generate(blocking, prompt=filler + " forbidden").status == 400
    assert generate(blocking, prompt="Hello", memory="forbidden").status == 400
    assert generate(blocking, "completions", prompt=["Hello", "forbidden"]).status == 400


def test_every_text_part_of_the_last_messages_is_judged(blocking, moderation):
    parts = [{"type": "text", "text": text} for text in ("One", "forbidden", "three")]
    messages = [user("Old"), {"role": "system", "content": parts}, user(parts[:1])]

    assert generate(blocking, "chat", messages=messages).status == 400
    assert moderation.inputs == [["One\nforbidden\nthree", "One"]]


def test_empty_messages_do_not_push_a_flagged_one_out_of_sight(blocking):
    messages = [user("forbidden"), user(""), user(" ")]

    assert generate(blocking, "chat", messages=messages).status == 400


def test_only_a_key_that_is_exempt_goes_unchecked(blocking, moderation):
    exempt, ordinary = blocking.add_key("--no-moderation"), blocking.add_key()

    assert generate(blocking, "chat", "forbidden", key=exempt).status == 200
    assert not moderation.requests
    assert generate(blocking, "chat", "forbidden", key=ordinary).status == 400


@pytest.mark.parametrize(("action", "status"), [("steer", 200), ("block", 503)])
def test_only_steering_serves_without_the_service(make_server, engine, cleanup, action, status):
    service = cleanup.enter_context(Moderation(delay=60))
    config = service.config(openai_moderation_action=action, openai_moderation_timeout=1)
    server = make_server(engine, **config)

    def assert_warned(reason):
        assert generate(server, "chat", "forbidden").status == status
        server.wait_for_log(f"could not check a request: {reason}")

    assert_warned("it is too slow")
    service.delay, service.status = 0, 500
    assert_warned("it answered with status 500")
    service.stop()
    assert_warned("asking it ended in ConnectionError")
    assert bool(engine.generations) == (action == "steer")
    assert ("moderation_unchecked_total 3" in server.get("/metrics").text) == (action == "steer")
