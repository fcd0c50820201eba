"""An attempt at one slice of a batch."""

import time
from dataclasses import replace

from llm_server.cluster.backend import Backend
from llm_server.cluster.model import Model
from llm_server.config.schema import Settings
from llm_server.errors import BackendError, ContextTooLong, InvalidRequest
from llm_server.tasks import Batch, Embedding, Outputs
from llm_server.text.batches import shortened, sizes, with_dimensions
from llm_server.text.charges import batch_charge
from llm_server.wire.failures import read_timeout
from llm_server.workers.attempt import Attempt, AttemptResult, Completed
from llm_server.workers.cancel_scope import CancelScope


class BatchAttempt(Attempt):
    """Adds the slice's rows to `outputs`: all of them, or none."""

    def __init__(self, backend: Backend, model: Model, batch: Batch, outputs: Outputs) -> None:
        super().__init__(backend, model, sum(sizes(batch)))
        self._batch = replace(batch, model=self.capabilities.engine_model)
        self._outputs = outputs

    def _call_engine(self, timeout: float, settings: Settings, scope: CancelScope) -> AttemptResult:
        with scope, read_timeout(timeout):
            made = self._trimmed(self._batch) if self._batch.trim else self._ask(self._batch)
        self.status, self.first_token = 200, time.monotonic()
        self.counted_prompt_tokens = made.tokens
        self._keep(made)
        return Completed()

    def _ask(self, batch: Batch) -> Outputs:
        engine = self.engine
        made = engine.embed(batch) if isinstance(batch, Embedding) else engine.rerank(batch)
        if len(made.rows) != len(batch.inputs) or not all(made.rows):
            raise BackendError("did not answer every input")
        return Outputs(made.rows, batch_charge(batch, made.tokens, self.capabilities.context))

    def _trimmed(self, batch: Batch) -> Outputs:
        """Engines do not say which input is too long, and only that one may be cut."""
        try:
            return self._ask(batch)
        except ContextTooLong:
            if middle := len(batch.inputs) // 2:
                halves = (batch.inputs[:middle], batch.inputs[middle:])
                first, second = (self._trimmed(replace(batch, inputs=half)) for half in halves)
                return Outputs(first.rows + second.rows, first.tokens + second.tokens)
            if shorter := shortened(batch, self.capabilities.context):
                return self._trimmed(shorter)
            raise

    def _keep(self, made: Outputs) -> None:
        rows, earlier = made.rows, self._outputs.rows
        if isinstance(self._batch, Embedding) and (wanted := self._batch.dimensions):
            if wanted > len(rows[0]):
                message = f"The field dimensions is {wanted}, but this model has {len(rows[0])}."
                raise InvalidRequest(message, field="dimensions")
            rows = [with_dimensions(row, wanted) for row in rows]
        if len({len(row) for row in (*earlier[:1], *rows)}) > 1:
            raise BackendError("sent vectors of another size than before")
        earlier += rows
        self._outputs.tokens += made.tokens
