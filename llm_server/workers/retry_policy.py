"""Decides what follows an attempt that did not complete its task. Nothing here has a side effect.

When an engine dies in the middle of a reply, its attempt ends in `BackendFailed`. The decision is
then `Move`: the request goes to the front of the queue without that backend, and the next attempt
asks another engine to go on from the reply so far, or to start over if the client has seen no
answer yet. If no other engine can do either, or three have crashed on it, the decision is `GiveUp`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from llm_server.cluster.capabilities import Trust
from llm_server.cluster.model import RESTART_SECONDS
from llm_server.errors import (
    BackendError,
    ContextTooLong,
    GenerationFailed,
    InvalidRequest,
    ServerError,
)
from llm_server.features import Unsupported
from llm_server.generation import Generation
from llm_server.tasks import Task
from llm_server.text.fitting import DEFAULT_REPLY_TOKENS, shortened
from llm_server.text.prompts import flattened, without_tool_images
from llm_server.wire.failures import ConnectError, NoChatTemplate, ReplyTooLong, SharedContextFull
from llm_server.workers.attempt import BackendFailed, OutOfContext, Preempted, Rejected, Setback

MAX_CRASHES = 3  # A request may be what crashes engines, and must not get to try them all.
MAX_FULL_CONTEXTS = 3


class Candidate(NamedTuple):
    id: str
    trust: Trust = "own"
    context: int = 0  # 0 if it is unknown
    is_working: bool = True


class History(NamedTuple):
    task: Task  # as the attempt was given it
    backend: Candidate  # where the attempt ran
    others: Sequence[Candidate] = ()  # the other backends that could go on with the task
    can_stay: bool = True  # whether the same backend could go on with it
    failures: Sequence[BackendError] = ()  # of all attempts, this one included
    has_output: bool = False
    has_waited: bool = False


@dataclass(frozen=True)
class Finish:
    """The reply ends where it is."""


@dataclass(frozen=True)
class RetryHere:
    """The request keeps its slot, and the engine is asked again."""

    task: Task


@dataclass(frozen=True)
class Move:
    """The request goes to the front of the queue."""

    excluded: frozenset[str] = frozenset()  # the backends that it will not try again


@dataclass(frozen=True)
class MakeWay:
    """The request goes behind those that it has made way for."""


@dataclass(frozen=True)
class GiveUp:
    error: ServerError


Decision = Finish | RetryHere | Move | MakeWay | GiveUp


def decide(history: History, result: Setback) -> Decision:
    match result:
        case Preempted():
            return MakeWay()
        case OutOfContext():
            return _move_to_better(history, ContextTooLong("")) or Finish()
        case BackendFailed(error):
            return _after_failure(history, error)
        case Rejected(reason, is_midway=True):
            return _give_up(history, reason)
        case Rejected(workaround=str()):
            return RetryHere(history.task)
        case Rejected(reason, refuses_to_continue=True):
            return _after_refusal_to_continue(history, reason)
        case Rejected(reason):
            return _move_to_better(history, reason) or _change_request(history, reason)


def generation_failed(failures: Sequence[BackendError], has_output: bool) -> GenerationFailed:
    what = "The reply was cut off" if has_output else "The generation failed"
    has_died = not failures[-1].status  # An engine that answers with an error is still there.
    told = (error.retry_after for error in failures if error.retry_after)
    retry_after = min(told, default=RESTART_SECONDS if has_died else 1)
    return GenerationFailed(f"{what}: the backend {failures[-1]}.", retry_after=retry_after)


def _after_failure(history: History, error: BackendError) -> Decision:
    failures = history.failures
    if isinstance(error, SharedContextFull) and history.backend.context and history.can_stay:
        # The engine is sound, and from now on the queue gives it less at once.
        count = sum(isinstance(failure, SharedContextFull) for failure in failures)
        if count <= MAX_FULL_CONTEXTS:
            return Move()
    if history.has_waited and isinstance(error, ConnectError) and len(failures) == 1:
        return Move()  # It has waited its turn, so it may also wait for this engine's return.
    crashes = sum(map(_broke_off_or_hung, failures))
    if crashes < MAX_CRASHES and any(other.is_working for other in history.others):
        return Move(frozenset({history.backend.id}))
    return GiveUp(generation_failed(failures, history.has_output))


def _broke_off_or_hung(error: BackendError) -> bool:
    return not (error.status or isinstance(error, ConnectError))


def _after_refusal_to_continue(history: History, reason: InvalidRequest) -> Decision:
    """Some templates cannot go on from a last message, but another engine's may."""
    if history.can_stay:
        return RetryHere(history.task)
    if any(other.is_working for other in history.others):
        return Move(frozenset({history.backend.id}))
    return _give_up(history, reason)


def _move_to_better(history: History, reason: InvalidRequest) -> Move | None:
    """Moves the request if another backend has what this one has turned out to lack."""
    here = history.backend

    def is_better(other: Candidate) -> bool:
        if here.trust == "lent" and other.trust == "own":  # A lender's refusal is not final.
            return not isinstance(reason, NoChatTemplate)
        if isinstance(reason, ContextTooLong):
            return other.context > here.context
        return isinstance(reason, Unsupported)

    better = list(filter(is_better, history.others))
    # A paid API does not count, or anyone could reach it at once by asking for too much.
    if any(other.is_working and other.trust in ("own", "lent", here.trust) for other in better):
        return Move(frozenset(worse.id for worse in (here, *history.others) if worse not in better))
    return None


def _change_request(history: History, reason: InvalidRequest) -> Decision:
    task = history.task
    if not isinstance(task, Generation):
        return GiveUp(reason)
    if isinstance(reason, NoChatTemplate) and task.messages is not None:
        try:
            return RetryHere(flattened(task))
        except Unsupported as unsupported:
            return _move_to_better(history, unsupported) or GiveUp(unsupported.with_traceback(None))
    if isinstance(reason, Unsupported) and (plain := without_tool_images(task)) != task:
        return RetryHere(plain)
    if isinstance(reason, ContextTooLong) and not history.has_output:
        # Where the context is unknown, the room that we left for the reply may be the cause.
        may_be_reply = isinstance(reason, ReplyTooLong) or not history.backend.context
        if may_be_reply and task.max_tokens > DEFAULT_REPLY_TOKENS:
            halved = max(task.max_tokens // 2, DEFAULT_REPLY_TOKENS)
            return RetryHere(replace(task, max_tokens=halved))
        if task.trim and (shorter := shortened(task)):
            return RetryHere(shorter)
    return _give_up(history, reason)


def _give_up(history: History, reason: InvalidRequest) -> GiveUp:
    if history.has_output:
        return GiveUp(GenerationFailed(f"The reply was cut off. {reason}", retry_after=1))
    return GiveUp(reason)
