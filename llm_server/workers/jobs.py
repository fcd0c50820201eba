"""The jobs of this process, and what can be asked about them from any other."""

import contextlib
import heapq
import time
from collections.abc import Callable, Iterator
from functools import partial

import gevent
from gevent.queue import SimpleQueue

from llm_server.accounts.caller import Caller
from llm_server.accounts.limits import limits_of, refusal
from llm_server.cluster.model import Model
from llm_server.errors import Aborted, Cancelled, ServerError, Unavailable
from llm_server.generation import Json
from llm_server.workers.context import WorkerContext
from llm_server.workers.inference import InferenceWorker
from llm_server.workers.job import Job, JobState

_MAX_LISTED = 200
_MAX_IDLE_GREENLETS = 64
_SOON_SECONDS = 2
_SHORT_SECONDS = 0.5


def shutting_down() -> Unavailable:
    return Unavailable(
        "The server is shutting down. Try again shortly.", code="shutting_down", retry_after=5
    )


class GreenletPool:
    """A greenlet that has ended its job waits for the next. A new one must first get a stack."""

    def __init__(self) -> None:
        self._due: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._idle = 0

    def start(self, work: Callable[[], None]) -> None:
        self._due.put(work)
        if self._idle:
            self._idle -= 1
        else:
            gevent.spawn(self._serve)

    def _serve(self) -> None:
        while True:
            self._due.get()()
            if self._idle >= _MAX_IDLE_GREENLETS:
                return
            self._idle += 1


class Jobs:
    def __init__(self, context: WorkerContext) -> None:
        self.closed = False
        self._context = context
        self._pool = GreenletPool()
        self._by_id: dict[str, Job] = {}
        self._by_genkey: dict[str, Job] = {}
        self._on_close: set[Callable[[], None]] = set()

    def __len__(self) -> int:
        return len(self._by_id)

    def submit(self, job: Job, model: Model) -> None:
        """From here on, the job's worker is responsible for its last event and its row."""
        if self.closed:
            raise shutting_down()
        model = job.policy.require(model)
        if not model.usable():
            raise model.unavailable()
        self._by_id[job.id] = job
        self._pool.start(partial(self._run, job, model))

    def check(self, caller: Caller) -> None:
        """Raises if a request of this caller's would be refused now, whatever it held."""
        if self.closed:
            raise shutting_down()
        limits = limits_of(caller, self._context.config.settings)
        if any(map(caller.is_free_on, self._context.cluster.backends.values())):
            limits.drop_quotas()
        if result := self._context.dispatcher.check(caller, limits):
            raise refusal(result, limits, _SOON_SECONDS, _SOON_SECONDS, caller)

    def end_those_of(self, is_barred: Callable[[Caller], ServerError | None]) -> None:
        for job in self._by_id.values():
            if reason := is_barred(job.caller):
                job.cancel(reason)

    def _run(self, job: Job, model: Model) -> None:
        genkey = job.genkey and job.caller.scope(job.genkey)
        if genkey:
            self._by_genkey[genkey] = job
        try:
            InferenceWorker(self._context, job, model).run()
        finally:
            del self._by_id[job.id]
            if self._by_genkey.get(genkey) is job:
                del self._by_genkey[genkey]

    def tick(self) -> None:
        now = time.monotonic()
        for job in self._by_id.values():
            if (
                job.keep_alive_seconds or job.attempts
            ):  # a blocking request that waits needs nothing
                job.tick(now)

    def note_progress(self) -> None:
        """Journals a row for each longer request, in case this process dies."""
        before = time.time() - _SHORT_SECONDS
        for job in self._by_id.values():
            has_news = job.attempts or not job.has_crash_row
            if job.received < before and has_news and job.state is not JobState.FINISHED:
                job.has_crash_row = True
                self._context.recorder.note_progress(job)

    @contextlib.contextmanager
    def waking_on_close(self, wake: Callable[[], None]) -> Iterator[None]:
        self._on_close.add(wake)
        try:
            yield
        finally:
            self._on_close.remove(wake)

    def close(self, should_stop: Callable[[Job], bool]) -> None:
        self.closed = True
        for wake in self._on_close:
            wake()
        for job in self._by_id.values():
            if should_stop(job):
                job.cancel(shutting_down())

    def answer(self, question: Json) -> list[Json]:
        match question:
            case {"check": genkey} if job := self._by_genkey.get(genkey):
                return [{"text": job.reply.text if job.reply else ""}]
            case {"abort": genkey} if job := self._by_genkey.get(genkey):
                job.cancel(Aborted())
                return [{"id": job.id}]
            case {"cancel": request_id} if job := self._by_id.get(request_id):
                job.cancel(Cancelled("An admin cancelled this request."))
                return [{"id": job.id}]
            case {"list": _}:
                first = heapq.nsmallest(_MAX_LISTED, self._by_id.values(), _running_first)
                return [_describe(job) for job in first]
            case _:
                return []


def _running_first(job: Job) -> tuple[int, float]:
    return job.place.position, job.received


def _describe(job: Job) -> Json:
    return {
        "id": job.id,
        "state": "running" if job.state is JobState.RUNNING else "waiting",
        "position": job.place.position,
        "needs_memory": job.place.needs_memory,
        "api": job.api,
        "model": job.model,
        "ip": job.caller.address,
        "token": job.caller.key.id if job.caller.key else None,
        "network": job.caller.network,
        "user": job.caller.user,
        "priority": job.caller.priority,
        "backend": job.attempts[-1].backend.label if job.attempts else "",
        "tokens": job.reply_tokens,
        "tokens_per_second": job.attempts[-1].recent_speed() if job.attempts else None,
        "seconds": round(time.time() - job.received, 1),
    }
