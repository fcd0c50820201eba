"""The one place where a request's row, log line and metrics are made, whatever its outcome."""

import contextlib
import logging
import time

from llm_server.config.live import LiveConfig
from llm_server.database.journal import Journal
from llm_server.database.request_log import TEXT_COLUMNS
from llm_server.database.usage import USAGE_COLUMNS
from llm_server.errors import Aborted, Crashed, ServerError
from llm_server.events import Finished
from llm_server.generation import Json, json_text
from llm_server.metrics import Metrics
from llm_server.text.log_text import parameters_of, start_of, texts_of
from llm_server.workers.billing import Bill, earns_credit
from llm_server.workers.job import Job
from llm_server.workers.rejections import RejectionLimiter
from llm_server.workers.timeline import timeline_of

log = logging.getLogger(__name__)
request_log = logging.getLogger("llm_server.requests")

_WARNING_SECONDS = 10
_IMPERSONAL_HEADERS = ("accept", "content-length", "content-type", "user-agent")
_LINE_FIELDS = (
    *("request_id", "api", "model", "outcome", "status", "ip", "token"),
    *("prompt_tokens", "response_tokens", "queue_time", "gen_time"),
)


class Recorder:
    def __init__(self, config: LiveConfig, journal: Journal, metrics: Metrics) -> None:
        self._config = config
        self._journal = journal
        self._metrics = metrics
        self.rejections = RejectionLimiter(config)
        self.dropped_at = float("-inf")
        self._dropped = 0
        self._warned_at = float("-inf")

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
        row |= {"error": f"{error.code}: {error}", "parameters": parameters_of(job.task, False)}
        with contextlib.suppress(OSError):  # Rows that are dropped raise the alarm already.
            self._journal.running.put(row)

    def sum_up_refusals(self) -> None:
        for row in self.rejections.end_window():
            self._append(row)

    def _texts(self, job: Job, error: ServerError | None, result: Finished | None) -> Json:
        """Returns the columns that can hold users' text."""
        task, headers = job.task, job.headers
        if not self._config.settings.log_prompts or job.caller.forbids_logging:
            headers = {name: headers[name] for name in _IMPERSONAL_HEADERS if name in headers}
            return {
                "headers": json_text(headers),
                "parameters": parameters_of(task, with_text=False),
            }
        # Anyone could otherwise fill the disk with requests that cost them nothing.
        is_whole = result is not None or not error or error.outcome == "failed"
        texts: Json = {"headers": json_text(headers), "error": error and f"{error.code}: {error}"}
        try:
            texts["parameters"] = parameters_of(task, with_text=is_whole)
            return texts | (texts_of(task, result) if is_whole else {"prompt": start_of(task)})
        except Exception:  # The charge must stand all the same.
            log.exception("The text of request %s could not be recorded.", job.id)
            return texts

    def _keep(self, job: Job, facts: Json, texts: Json) -> None:
        row = facts | texts
        if kept := row if row["charged"] else self.rejections.to_store(job.caller.network, row):
            request_log.info("", extra={"fields": {name: facts[name] for name in _LINE_FIELDS}})
            self._append(kept)

    def _append(self, row: Json) -> None:
        try:
            self._journal.append(row, self._config.settings.max_journal_bytes)
        except OSError as problem:
            self._drop(problem)
            if row["charged"]:
                self._journal.dropped.append({name: row.get(name) for name in USAGE_COLUMNS})

    def _drop(self, problem: Exception) -> None:
        self._dropped += 1
        self.dropped_at = time.monotonic()
        self._metrics.count_dropped_row()
        if time.monotonic() - self._warned_at > _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            log.error("REQUESTS ARE NOT BEING LOGGED: %s. %d rows dropped.", problem, self._dropped)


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
        "timeline": json_text(timeline_of(job, result)),
        # The rest goes only into the totals.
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
