"""Lending hours, the screen on a lender's replies, and the comparison of models."""

import pytest

from llm_server.errors import SetupError
from llm_server.generation import Delta
from llm_server.lending.comparison import Token, is_same_model
from llm_server.lending.pausing import Schedule
from llm_server.workers.screening import FailedCheck, Screen


@pytest.mark.parametrize(
    "typed", ["22:00-07:00", "22-7", " 22.00 \u2013 7:00", "22:00-24:00, 0:00-7:00"]
)
def test_hours_run_over_midnight_however_they_are_typed(typed):
    minutes = (22 * 60 - 1, 22 * 60, 0, 7 * 60 - 1, 7 * 60)

    assert list(map(Schedule([typed]).includes, minutes)) == [False, True, True, True, False]


@pytest.mark.parametrize(
    "typed", ["22:00", "10pm-7am", "25:00-7:00", "24:30-7:00", "7:00-7:00", "7:60-9"]
)
def test_other_hours_are_refused_with_an_example(typed):
    with pytest.raises(SetupError, match="as in 22:00-07:00"):
        Schedule([typed])


def screened(*texts):
    deltas = [*map(Delta, texts), Delta("", finish_reason="stop")]
    return "".join(delta.text for delta in Screen(lambda: True).passed(deltas))


@pytest.mark.parametrize(
    "texts",
    [
        ["A"],
        ["..."],
        ["1"] * 5,
        ["No", "!", "!", "!", "!"],
        ["\n", "Hi", "\n"],
        ["|", *["---"] * 30, "|"],
    ],
)
def test_odd_but_true_replies_pass_unchanged(texts):
    assert screened(*texts) == "".join(texts)


@pytest.mark.parametrize("texts", [[], [" "], ["G"] * 4, [" the"] * 12, ["Hi", *["\n"] * 60]])
def test_empty_and_degenerate_replies_fail(texts):
    with pytest.raises(FailedCheck):
        screened(*texts)


OURS = [
    Token(" the", {" the": -1.0, " a": -1.3, " no": -5.0}),
    Token(" sea", {" sea": -0.1, " cat": -4.0}),
]


@pytest.mark.parametrize(
    ("text", "prompts", "verdict"),
    [
        ("the sea", 8, True),
        (" a boat", 8, True),
        (" the cat", 8, None),
        (" the cat", 16, False),
        ("", 16, False),
    ],
)
def test_a_close_choice_passes_and_an_unlikely_one_fails_once_it_is_clear(text, prompts, verdict):
    assert is_same_model([(OURS, text)] * prompts) is verdict
