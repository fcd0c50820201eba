"""The one place where a request's row, log line and metrics are made, whatever its outcome."""

import contextlib
import logging
import math
import time

from llm_server.config.live import LiveConfig
from llm_server.database.disk import DiskSpace
from llm_server.database.journal import Journal
from llm_server.database.request_log import TEXT_COLUMNS, without_text
from llm_server.database.usage import USAGE_COLUMNS
from llm_server.errors import Aborted, Crashed, ServerError
from llm_server.events import Finished
from llm_server.generation import Json, json_text
from llm_server.metrics import Metrics
from llm_server.text.log_text import (
    ending_of,
    numbers_of,
    parameters_of,
    prompt_of,
    response_of,
)
from llm_server.workers.billing import Bill, earns_credit
from llm_server.workers.job import Job
from llm_server.workers.long_texts import LongTexts
from llm_server.workers.rejections import RejectionLimiter
from llm_server.workers.timeline import timeline_of

log = logging.getLogger(__name__)
request_log = logging.getLogger("llm_server.requests")

_WARNING_SECONDS = 10
_SHARE_FOR_TEXT = 0.75  # of the journal; rows without text may fill the rest
_LONG_COLUMNS = (
    ("prompt", prompt_of, ending_of, 6000),
    ("parameters", parameters_of, numbers_of, 3000),
)
_IMPERSONAL_HEADERS = ("accept", "content-length", "content-type", "user-agent")
_LINE_FIELDS = (
    *("request_id", "api", "model", "outcome", "status", "ip", "token"),
    *("prompt_tokens", "response_tokens", "queue_time", "gen_time"),
)


class Recorder:
    def __init__(
        self, config: LiveConfig, journal: Journal, metrics: Metrics, long_texts: LongTexts
    ) -> None:
        self.long_texts = long_texts
        self.disk = DiskSpace(config.settings)
        self._config = config
        self._journal = journal
        self._metrics = metrics
        self.rejections = RejectionLimiter(config)
        self.dropped_at = self.stripped_at = -math.inf
        self._dropped = 0
        self._warned_at: dict[str, float] = {}

    def record(
        self,
        job: Job,
        error: ServerError | None,
        result: Finished | None = None,
        bill: Bill | None = None,
    ) -> None:
        """Only a request that has a `bill` counts in the usage. This never raises, since the
        request still has a slot to release and a client to answer."""
        try:
            charged = result if bill else None
            row = _facts(job, error, charged) | (self._charges(job, bill) if bill else {})
            self._metrics.count_request(row)
            self._keep(job, row, self._texts(job, error, result if job.reply_tokens else charged))
        except Exception as problem:
            log.exception("Request %s could not be recorded.", job.id)
            self._drop(problem)
        with contextlib.suppress(OSError):
            self._journal.running.remove(job.id)

    def _charges(self, job: Job, bill: Bill) -> Json:
        """Returns what the totals and the lenders' credit need. Only `waived_tokens` is a
        column."""
        shares: list[Json] = [
            {
                "backend": attempt.backend.id,
                "prompt_tokens": prompt,
                "response_tokens": reply,
                "waived_tokens": prompt + reply - charge,
                "lender": earns_credit(job, attempt) and attempt.backend.lender_member,
            }
            for attempt, prompt, reply, charge in bill.shares
        ]
        charges: Json = {"waived_tokens": sum(share["waived_tokens"] for share in shares)}
        if len(shares) > 1 or shares[0]["lender"]:
            charges |= {"shares": shares, "credit_rate": self._config.settings.lender_credit}
        return charges | {"is_free": True} if bill.is_free else charges

    def note_progress(self, job: Job) -> None:
        error, usage = Crashed(), job.usage_so_far()
        row = _facts(job, error, Finished([], usage) if usage else None)
        row |= {"error": f"{error.code}: {error}", "parameters": numbers_of(job.task)}
        with contextlib.suppress(OSError):  # Rows that are dropped raise the alarm already.
            self._journal.running.put(row)

    def sum_up_refusals(self) -> None:
        for row in self.rejections.end_window():
            self._append(row)

    def _texts(self, job: Job, error: ServerError | None, result: Finished | None) -> Json:
        """Returns the columns that can hold users' text."""
        task, headers = job.task, job.headers
        is_private = not self._config.settings.log_prompts or job.caller.forbids_logging
        if is_private or self.disk.is_almost_full:
            headers = {name: headers[name] for name in _IMPERSONAL_HEADERS if name in headers}
            return {"headers": json_text(headers), "parameters": numbers_of(task)}
        texts: Json = {"headers": json_text(headers), "error": error and f"{error.code}: {error}"}
        try:
            # Anyone could otherwise fill the disk with requests that cost them nothing.
            if result is None and error and error.outcome != "failed":
                return texts | {"prompt": ending_of(task), "parameters": numbers_of(task)}
            return texts | self._whole_texts(job) | {"response": response_of(task, result)}
        except Exception:  # The charge must stand all the same.
            log.exception("The text of request %s could not be recorded.", job.id)
            return texts

    def _whole_texts(self, job: Job) -> Json:
        """A long text goes into pieces, and its column gets a short form of it."""
        columns: Json = {}
        long = {}
        for column, whole, short, max_bytes in _LONG_COLUMNS:
            if len(text := whole(job.task)) > max_bytes:
                long[column], columns[column] = text, short(job.task)
            else:
                columns[column] = text.decode()
        return columns | {"manifest": self.long_texts.manifest_of(job, long)} if long else columns

    def _keep(self, job: Job, facts: Json, texts: Json) -> None:
        row = facts | texts
        if kept := row if row["charged"] else self.rejections.to_store(job.caller.network, row):
            request_log.info("", extra={"fields": {name: facts[name] for name in _LINE_FIELDS}})
            self._append(kept)

    def _append(self, row: Json) -> None:
        """Rows lose their text before any row is lost."""
        limit = self._config.settings.max_journal_bytes
        with contextlib.suppress(OSError):
            self._journal.append(row, limit * _SHARE_FOR_TEXT)
            if manifest := row.get("manifest"):
                self.long_texts.note_journaled(manifest)
            return
        try:
            self._journal.append(without_text(row), limit)
            self.stripped_at = time.monotonic()
            self._warn("Rows are losing their text: the journal or its disk is almost full.")
        except OSError as problem:
            self._drop(problem)
            if row["charged"]:
                self._journal.dropped.append({name: row.get(name) for name in USAGE_COLUMNS})

    def _drop(self, problem: Exception) -> None:
        self._dropped += 1
        self.dropped_at = time.monotonic()
        self._metrics.count_dropped_row()
        self._warn("REQUESTS ARE NOT BEING LOGGED: %s. %d rows dropped.", problem, self._dropped)

    def _warn(self, message: str, *values: object) -> None:
        if time.monotonic() - self._warned_at.get(message, -math.inf) > _WARNING_SECONDS:
            self._warned_at[message] = time.monotonic()
            log.error(message, *values)


def _facts(job: Job, error: ServerError | None, result: Finished | None) -> Json:
    first_token = job.reply and job.reply.first_token
    started, last = (job.attempts[0].began, job.attempts[-1]) if job.attempts else (None, None)
    failed = error is not None and not isinstance(error, Aborted)
    return {
        "request_id": job.id,
        "timestamp": job.received,
        "ip": job.caller.address,
        "token": job.caller.key.id if job.caller.key else None,
        "api": job.api,
        "model": job.model,
        "outcome": _outcome(error, result),
        "is_error": failed,
        "status": error.status if error and failed else 200,
        "backend_response_code": last and last.status,
        "charged": result is not None,
        "prompt_tokens": result.usage.input if result else 0,
        "response_tokens": result.usage.output if result else 0,
        "queue_time": job.place.waited,
        "first_token_time": first_token - started if first_token and started else None,
        "gen_time": time.monotonic() - started if started else None,
        "backend_url": last and last.backend.settings.address,
        "request_url": job.url,
        "error": error and error.code,  # an engine's own words may quote the prompt
        **dict.fromkeys(TEXT_COLUMNS),
        "end_user": job.caller.user or None,
        "waived_tokens": 0,
        "steps": timeline_of(job, result),
        # The rest goes only into the totals.
        "has_timed_out": error is not None and error.code == "queue_timeout",
        "daily_tokens": job.caller.key and job.caller.key.daily_tokens,
        "account": job.caller.account,
        "key_account": job.caller.key_account,
        "network": job.caller.network,
        "tier": job.caller.tier_name,
        "backend": last and last.backend.id,
    }


def _outcome(error: ServerError | None, result: Finished | None) -> str:
    if error is None:
        return "served"
    return "failed" if result and error.outcome == "refused" else error.outcome
