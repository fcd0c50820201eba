"""The released members of the classes on a request's path."""

from typing import Any

from llm_server.compat.replies import Finished, new_result


class OldHeartbeat:
    def note_pace(self: Any, model: str, seconds: float, tokens: int) -> None:
        self._dispatcher.note_pace(model, seconds, tokens)


class OldWorkshop:
    def __init__(
        self: Any,
        config: Any,
        cluster: Any,
        preparer: Any,
        dispatcher: Any,
        heartbeat: Any = None,
        quotas: Any = None,
        recorder: Any = None,
        metrics: Any = None,
        overflow: Any = None,
    ) -> None:
        self._new_init(
            config,
            cluster,
            preparer,
            dispatcher,
            quotas,
            recorder,
            metrics,
            *filter(None, [overflow]),
        )
        vars(self)["_heartbeat"] = heartbeat

    @property
    def heartbeat(self: Any) -> Any:
        return self._heartbeat or self.dispatcher  # which has the `note_pace` that it was there for


class OldPreparer:
    def prepare(self: Any, job: Any, model: Any, settings: Any) -> Any:
        return self.plan(job, model, settings).task


class OldRecorder:
    def record(self: Any, job: Any, error: Any, result: Any = None) -> None:
        self._new_record(job, error, new_result(result) if isinstance(result, Finished) else result)
