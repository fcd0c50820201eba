"""Stop strings on every API, whether the engine enforces them or we do."""

import pytest

from tests.support.clients import APIS, generate, row_of, wait_until
from tests.support.sharing import shared_server

pytestmark = [pytest.mark.xdist_group("stop_strings"), pytest.mark.parametrize("api", APIS)]
engine, server = shared_server()

DOZENS = [f"\nName{number}:" for number in range(48)]
few_or_dozens = pytest.mark.parametrize("others", [[], DOZENS], ids=["one", "dozens"])


@few_or_dozens
def test_no_part_of_a_stop_string_leaks_across_tokens(server, engine, api, others):
    engine.reply("Hi", "\nUs", "er:", " more")

    result = generate(server, api, stop=[*others, "\nUser:"])

    assert (result.text, result.complete) == ("Hi", True)
    assert result.finish_reason == (None if api == "websocket" else "stop")


@few_or_dozens
def test_held_text_is_released_when_it_was_no_stop_string(server, engine, api, others):
    for pieces in (["Hi", "\nUs"], ["Hi", "\nUs", "ually"]):
        engine.reply(*pieces)
        assert generate(server, api, stop=[*others, "\nUser:"]).text == "".join(pieces)
    assert generate(server, api, stop=[*others, "\nUser:"], max_tokens=2).text == "Hi\nUs"


def test_the_sixth_stop_string_works_though_the_engine_takes_four(server, engine, api):
    engine.reply("ok", " F", ":", " no")
    engine.hold(after=3)

    result = generate(server, api, stop=[f"{letter}:" for letter in "ABCDEF"])

    assert result.text == row_of(server, result)["response"] == "ok "
    wait_until(lambda: engine.cancelled)


def test_empty_stop_strings_are_dropped_and_a_single_one_may_be_bare(server, engine, api):
    engine.reply("One.", " Two.")

    for nothing in ([], [""], "", [None]):
        assert generate(server, api, stop=nothing).text == "One. Two."
    assert generate(server, api, stop=["", " Two"]).text == "One."
    assert generate(server, api, stop=" Two").text == "One."
