"""One request in progress: the meeting point of its handler and its inference worker."""

import logging
import os
import time
from dataclasses import dataclass, field

from llm_server.accounts.caller import Caller
from llm_server.accounts.ledger import Holding
from llm_server.accounts.routing import RoutingPolicy
from llm_server.errors import InternalError, ServerError
from llm_server.events import Queued, Usage, Working
from llm_server.generation import Generation
from llm_server.tasks import Outputs, Task
from llm_server.text.reply import Reply
from llm_server.workers.attempt import Attempt
from llm_server.workers.interruptions import Interruptible
from llm_server.workers.mailbox import Mailbox

log = logging.getLogger(__name__)


def _new_id() -> str:
    """Ordered by time, so that the database appends to its index."""
    return f"{time.time_ns() // 1000:014x}{os.urandom(7).hex()}"


@dataclass(slots=True)
class Place:
    """Where a job stands in the queue. Only the dispatcher writes it."""

    position: int = 0  # 0 when not waiting
    expected_start: float = 0
    estimated_wait: float = 0  # at admission
    waited: float | None = None  # for its first slot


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
    heartbeat: float | None = None  # seconds between keep-alives; None for a blocking reply
    holding: Holding = field(default_factory=Holding, init=False)
    kept_bytes: int = field(default=0, init=False)  # of the request, to repeat in the reply

    # The worker writes these, and cuts a large task down to what is sent.
    reply: Reply | None = None
    outputs: Outputs | None = field(default=None, init=False)  # of a batch, so far
    attempts: list[Attempt] = field(default_factory=list, init=False)

    is_noted: bool = field(default=False, init=False)  # it has a row for the case of a crash
    is_ending: bool = field(default=False, init=False)
    place: Place = field(default_factory=Place, init=False)
    mailbox: Mailbox = field(default_factory=Mailbox, init=False)
    waits: Interruptible = field(default_factory=Interruptible, init=False)

    @property
    def policy(self) -> RoutingPolicy:
        return RoutingPolicy(self.caller, self.task)

    def usage_so_far(self) -> Usage | None:
        """None until an engine has made something for it."""
        if self.reply and self.reply.tokens:
            return self.reply.usage()
        return Usage(self.outputs.tokens, 0) if self.outputs and self.outputs.rows else None

    def cancel(self, reason: ServerError) -> None:
        if not self.mailbox.is_closed:
            self.waits.cancel(reason)

    def tick(self, now: float) -> None:
        """Called several times a second, in place of a timer for every token."""
        self.waits.check_deadline(now)
        if self.heartbeat and self.mailbox.quiet_for(now) >= self.heartbeat:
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
