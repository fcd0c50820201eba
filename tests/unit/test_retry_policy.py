"""What follows an attempt that did not complete. No server is needed to decide that."""

import pytest

from llm_server.errors import BackendError, ContextTooLong, GenerationFailed
from llm_server.features import Unsupported
from llm_server.generation import Generation
from llm_server.generation_options import Options, Tools, function_tool
from llm_server.tasks import Embedding
from llm_server.wire.failures import (
    ConnectError,
    EngineRefusal,
    NoChatTemplate,
    ReplyTooLong,
    SharedContextFull,
)
from llm_server.workers.attempt import BackendFailed, OutOfContext, Preempted, Rejected
from llm_server.workers.retry_policy import (
    Candidate,
    Finish,
    GiveUp,
    History,
    MakeWay,
    Move,
    RetryHere,
    decide,
)

STORY = Generation("Once upon a time " * 100, max_tokens=100)
CHAT = Generation(messages=[{"role": "user", "content": "Hi"}], max_tokens=100)
HERE, TWIN = Candidate("here", context=4096), Candidate("twin", context=4096)
LARGE = Candidate("large", context=32768)
CRASH = BackendError("broke off its answer")


def after(result, task=STORY, backend=HERE, **history):
    return decide(History(task, backend, **history), result)


def after_failures(*failures, **history):
    return after(BackendFailed(failures[-1]), failures=failures, **history)


def moved_from(*names):
    return Move(frozenset(names))


@pytest.mark.parametrize("has_output", [False, True])
def test_a_failure_moves_the_request_for_good(has_output):
    assert after_failures(CRASH, others=[TWIN], has_output=has_output) == moved_from("here")


@pytest.mark.parametrize("others", [[], [TWIN._replace(is_working=False)]])
def test_with_no_other_backend_the_error_says_whether_a_reply_was_cut(others):
    errors = [after_failures(CRASH, others=others, has_output=cut).error for cut in (False, True)]

    assert list(map(str, errors)) == [
        "The generation failed: the backend broke off its answer.",
        "The reply was cut off: the backend broke off its answer.",
    ]


def test_a_request_may_crash_only_three_engines_but_get_any_number_of_error_statuses():
    assert after_failures(CRASH, CRASH, others=[TWIN]) == moved_from("here")
    assert isinstance(after_failures(CRASH, CRASH, CRASH, others=[TWIN]), GiveUp)
    assert after_failures(*[BackendError("", status=500)] * 9, others=[TWIN]) == moved_from("here")


def test_the_client_hears_the_shortest_wait_that_an_engine_named():
    failures = [BackendError("is busy", status=429) for _ in range(3)]
    failures[0].retry_after, failures[1].retry_after = 30, 7

    assert after_failures(*failures).error.retry_after == 7


def test_a_request_that_has_queued_waits_once_for_an_engine_that_it_never_reached():
    away = ConnectError("cannot be reached")

    assert after_failures(away, has_waited=True) == Move()
    assert isinstance(after_failures(away, away, has_waited=True), GiveUp)
    assert isinstance(after_failures(away), GiveUp)


def test_a_full_shared_context_is_tried_again_three_times():
    full = SharedContextFull("ran out of context", status=500)

    assert after_failures(full, full, full) == Move()
    assert isinstance(after_failures(full, full, full, full), GiveUp)
    assert isinstance(after_failures(full, can_stay=False), GiveUp)


def test_a_preempted_request_waits():
    assert after(Preempted()) == MakeWay()


@pytest.mark.parametrize("task", [STORY, Embedding(["a"])])
def test_a_refusal_is_not_retried(task):
    reason = EngineRefusal("No such token id.")

    assert after(Rejected(reason), task, others=[TWIN, LARGE]) == GiveUp(reason)


def test_a_refusal_with_a_workaround_is_retried_in_place_unless_text_has_come():
    reason = EngineRefusal("Unknown field.")

    assert after(Rejected(reason, "no field"), others=[TWIN]) == RetryHere(STORY)
    midway = after(Rejected(reason, "no field", is_midway=True), has_output=True)
    assert isinstance(midway.error, GenerationFailed)


@pytest.mark.parametrize("result", [Rejected(ContextTooLong("")), OutOfContext()])
def test_what_does_not_fit_moves_only_to_a_larger_context(result):
    assert after(result, others=[TWIN, LARGE]) == moved_from("here", "twin")
    assert not isinstance(after(result, others=[TWIN]), Move)


def test_a_reply_that_fills_the_largest_context_ends_there():
    assert after(OutOfContext(), others=[TWIN], has_output=True) == Finish()


def test_a_missing_feature_moves_the_request_but_never_to_a_paid_api_alone():
    reason = Unsupported(["images"])

    assert after(Rejected(reason), others=[TWIN]) == moved_from("here")
    assert after(Rejected(reason), others=[Candidate("api", "paid")]) == GiveUp(reason)


def test_a_lenders_refusal_is_checked_on_our_own_backend():
    others = [TWIN, Candidate("other lender", "lent")]

    decision = after(
        Rejected(EngineRefusal("No.")), backend=Candidate("lent", "lent"), others=others
    )

    assert decision == moved_from("lent", "other lender")


def test_a_chat_is_flattened_for_a_model_with_no_template_unless_it_has_tools():
    with_tools = CHAT.copy()
    with_tools.options = Options(Tools([function_tool("f", None, None)]))

    assert after(Rejected(NoChatTemplate()), CHAT).task.prompt == "### USER: Hi\n\n### ASSISTANT:"
    assert after(Rejected(NoChatTemplate()), with_tools, others=[TWIN]) == moved_from("here")
    assert after(Rejected(NoChatTemplate()), with_tools).error.features == ["tools"]


def test_the_reply_is_halved_before_the_prompt_is_trimmed():
    task, lengths = Generation(STORY.prompt, max_tokens=2000, trim=True), []

    while (task := after(Rejected(ReplyTooLong("")), task).task).prompt == STORY.prompt:
        lengths.append(task.max_tokens)

    assert lengths == [1000, 512]
    assert STORY.prompt.endswith(task.prompt)
