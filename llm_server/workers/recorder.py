"""The one place where a request's row, log line and metrics are made, whatever its outcome."""

import contextlib
import logging
import time

import orjson

from llm_server.config.live import LiveConfig
from llm_server.database.journal import Journal
from llm_server.database.usage import USAGE_COLUMNS
from llm_server.errors import Aborted, Crashed, ServerError
from llm_server.events import Choice, Finished
from llm_server.generation import Generation, Json, message_text
from llm_server.metrics import Metrics
from llm_server.tasks import Embedding, Rerank, Task
from llm_server.text.messages import beside_content
from llm_server.workers.job import Job
from llm_server.workers.tally import Tally

log = logging.getLogger(__name__)
request_log = logging.getLogger("llm_server.requests")

_REFUSED_CHARACTERS = 1000
_CUT = {"role": "cut", "content": "The rest was not stored."}
_LONGEST_TEXT = 2_000_000  # characters; a longer prompt keeps its end, which is what is answered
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
        self.tally = Tally(config)
        self.dropped_at = float("-inf")
        self._dropped = 0
        self._warned_at = float("-inf")

    def record(self, job: Job, error: ServerError | None, result: Finished | None = None) -> None:
        """`result` is given for a request that counts as use. Never raises: the request still has
        a slot to release and a client to answer."""
        try:
            row = _facts(job, error, result)
            self._metrics.count_request(row)
            self._keep(job, row, self._texts(job, error, result))
        except Exception as problem:
            log.exception("Request %s could not be recorded.", job.id)
            self._drop(problem)
        with contextlib.suppress(OSError):
            self._journal.running.remove(job.id)

    def note_progress(self, job: Job) -> None:
        """Keeps the row that a request in progress is to get if this process dies."""
        error, usage = Crashed(), job.usage_so_far()
        row = _facts(job, error, Finished([], usage) if usage else None)
        with contextlib.suppress(OSError):  # rows that are dropped raise the alarm already
            self._journal.running.put(row | {"error": f"{error.code}: {error}", "headers": None})

    def sum_up_refusals(self) -> None:
        for row in self.tally.end_window():
            self._append(row)

    def _texts(self, job: Job, error: ServerError | None, result: Finished | None) -> Json:
        if not self._config.settings.log_prompts or job.caller.forbids_logging:
            return {
                "headers": _json({k: v for k, v in job.headers.items() if k in _IMPERSONAL_HEADERS})
            }
        try:
            return _texts(job.task, error, result)
        except Exception:  # the charge must stand all the same
            log.exception("The text of request %s could not be recorded.", job.id)
            return {}

    def _keep(self, job: Job, facts: Json, texts: Json) -> None:
        row = facts | texts
        if kept := row if row["charged"] else self.tally.to_store(job.caller.network, row):
            request_log.info("", extra={"fields": {name: facts[name] for name in _LINE_FIELDS}})
            self._append(kept)

    def _append(self, row: Json) -> None:
        try:
            self._journal.append(row, self._config.settings.max_journal_bytes)
        except OSError as problem:
            self._drop(problem)
            if row["charged"]:
                self._journal.dropped.append({name: row[name] for name in USAGE_COLUMNS})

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
        "headers": _json(job.headers),
        "parameters": _json(_numeric_parameters(job.task)),
        "prompt": None,
        "response": None,
        "end_user": job.caller.user or None,
        # The rest goes only into the totals.
        "account": job.caller.account,
        "network": job.caller.network,
        "tier": job.caller.tier_name,
        "backend": last and last.backend.id,
    }


def _outcome(error: ServerError | None, result: Finished | None) -> str:
    if error is None:
        return "served"
    return "failed" if result and error.outcome == "refused" else error.outcome


def _numeric_parameters(task: Task) -> Json:
    if not isinstance(task, Generation):
        return {"inputs": len(task.inputs)}
    numbers = {k: v for k, v in task.samplers.items() if isinstance(v, int | float)}
    return {"max_tokens": task.max_tokens or None, "n": task.n, **numbers}


def _texts(task: Task, error: ServerError | None, result: Finished | None) -> Json:
    """The columns that `log_prompts: false` leaves without users' text. Vectors are never kept."""
    texts: Json = {"error": error and f"{error.code}: {error}"}
    if result is None and error and error.outcome != "failed":
        # Or anyone could fill the disk with requests that cost them nothing.
        return texts | {"prompt": _start_of(task)}
    prompt = _prompt(task)
    texts["prompt"] = prompt[-_LONGEST_TEXT:]
    if isinstance(task, Rerank):
        texts["response"] = result and _json([score for (score,) in result.rows])
    elif isinstance(task, Generation):
        texts["response"] = result and _response(result.choices)
        parameters = _numeric_parameters(task) | task.samplers | task.options | {"stop": task.stop}
        if len(stored := _json(parameters)) <= _LONGEST_TEXT:
            texts["parameters"] = stored
    return texts


def _start_of(task: Task) -> str:
    """A chat stays readable as one, and ends with a message of the role `cut`."""
    if not (isinstance(task, Generation) and task.messages):
        return _prompt(task)[:_REFUSED_CHARACTERS]
    if (
        len(task.messages) < _REFUSED_CHARACTERS
        and len(whole := _prompt(task)) <= _REFUSED_CHARACTERS
    ):
        return whole
    kept: list[Json] = []
    for message in task.messages:
        shown = {"role": message["role"], "content": message_text(message)[:_REFUSED_CHARACTERS]}
        while len(_json([*kept, shown, _CUT])) > _REFUSED_CHARACTERS:
            if not shown["content"]:
                return _json([*kept, _CUT])
            shown["content"] = shown["content"][:-50]
        kept.append(shown)
    return _json([*kept, _CUT])


def _prompt(task: Task) -> str:
    if isinstance(task, Rerank):
        return _json({"query": task.query, "documents": task.inputs})
    if isinstance(task, Embedding):
        return _json(task.inputs)
    if task.messages is not None:
        return _json([_without_media(message) for message in task.messages])
    return _json(task.batch) if task.batch else task.memory + task.prompt


def _without_media(message: Json) -> Json:
    if not isinstance(content := message.get("content"), list):
        return message
    parts = [part if part["type"] == "text" else {"type": part["type"]} for part in content]
    return message | {"content": parts}


def _response(choices: list[Choice]) -> str:
    stored = [{"text": choice.text, **beside_content(choice.parts)} for choice in choices]
    return choices[0].text if len(stored) == len(stored[0]) == 1 else _json(stored)


def _json(value: object) -> str:
    return orjson.dumps(value).decode()
