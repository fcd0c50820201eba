"""One request in progress: the meeting point of its handler and its inference worker."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple

from llm_server.accounts.caller import Caller
from llm_server.accounts.prompt_cache import Fingerprint
from llm_server.accounts.routing import RoutingPolicy
from llm_server.errors import InternalError, ServerError
from llm_server.events import Queued, Usage, Working
from llm_server.generation import Generation
from llm_server.tasks import Outputs, Task
from llm_server.text.reply import Reply
from llm_server.workers.attempt import Attempt
from llm_server.workers.cancel_scope import CancelScope
from llm_server.workers.mailbox import Mailbox

log = logging.getLogger(__name__)


def _new_id() -> str:
    """Ids are ordered by time, so that the database appends to its index."""
    return f"{time.time_ns() // 1000:014x}{os.urandom(7).hex()}"


class JobState(Enum):
    PREPARING = auto()  # It is being moderated and fitted to the context.
    QUEUED = auto()  # It waits for its first slot.
    RUNNING = auto()
    PAUSED = auto()  # It waits for another slot, after a preemption, a failure or a slice.
    FINISHED = auto()


WaitReason = Literal["slot", "memory", "load", "backend"]


class Wait(NamedTuple):
    began: float
    seconds: float
    reason: WaitReason


@dataclass(slots=True)
class Place:
    """Where a job stands in the queue. Only the dispatcher writes it."""

    position: int = 0  # 0 when not waiting
    needs_memory: bool = False  # whether it waits for that, and not for a slot
    expected_start: float = 0
    estimated_wait: float = 0  # at admission
    waited: float | None = None  # for its first slot
    waits: list[Wait] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Job:
    # The handler writes these, before it submits the job.
    api: str
    caller: Caller
    url: str
    headers: dict[str, str]
    id: str = field(default_factory=_new_id)
    received: float = field(default_factory=time.time)
    task: Task = field(default_factory=Generation)
    model: str = ""  # set once it is known to be one of ours
    genkey: str = ""  # by which its own client may check on it or abort it
    session_id: str = ""  # what its client calls the conversation
    keep_alive_seconds: float | None = None  # It is None unless the reply is streamed.
    # The worker calls this at each change of state. It may replace `task` with a trimmed one.
    on_state: "Callable[[Job], None] | None" = None

    # The worker writes these.
    state: JobState = JobState.PREPARING
    reply: Reply | None = None
    fingerprint: Fingerprint | None = None  # of its chat, if preparing it needed that
    outputs: Outputs | None = None  # of a batch, so far
    attempts: list[Attempt] = field(default_factory=list)
    is_out_of_quota: bool = False  # Then it runs only on the GPUs that its member lends.

    has_crash_row: bool = False  # The journal has a row for the case that this process dies.
    place: Place = field(default_factory=Place)
    mailbox: Mailbox = field(default_factory=Mailbox)
    scope: CancelScope = field(default_factory=CancelScope)

    @property
    def policy(self) -> RoutingPolicy:
        return RoutingPolicy(self.caller, self.task, self.is_out_of_quota)

    @property
    def reply_tokens(self) -> int:
        return self.reply.tokens if self.reply else 0

    def enter(self, state: JobState) -> None:
        self.state = state
        if self.on_state:
            self.on_state(self)

    def usage_so_far(self) -> Usage | None:
        """Returns None until an engine has produced something for this job."""
        if self.reply and self.reply.tokens:
            return self.reply.usage()
        return Usage(self.outputs.tokens, 0) if self.outputs and self.outputs.rows else None

    def cancel(self, reason: ServerError) -> None:
        if not self.mailbox.is_closed:
            self.scope.cancel(reason)

    def tick(self, now: float) -> None:
        self.scope.check_deadline(now)
        if self.keep_alive_seconds and self.mailbox.quiet_for(now) >= self.keep_alive_seconds:
            position, wait = self.place.position, max(self.place.expected_start - now, 0)
            self.mailbox.put([Queued(position, wait) if position else Working()])


def as_server_error(problem: Exception, job: Job) -> ServerError:
    """A mistake of ours must still end its request properly."""
    if isinstance(problem, ServerError):
        # Its frames would tie the request's text into a cycle, which only the collector frees.
        problem.__traceback__ = problem.__context__ = None
        return problem
    log.error("Request %s failed.", job.id, exc_info=problem)
    return InternalError()
