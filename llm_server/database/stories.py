"""What a row's timeline says about its request. A row from before 0.3.0 has only its last URL."""

from itertools import pairwise

import orjson

from llm_server.config.backend_names import backend_name
from llm_server.config.schema import Settings
from llm_server.generation import Json


class Story:
    def __init__(self, row: Json, settings: Settings) -> None:
        self.steps: list[Json] = orjson.loads(row["timeline"] or "[]")
        self._row = row
        self._attempts = [step for step in self.steps if "backend" in step]
        for step in self._attempts:
            step["backend"] = backend_name(step["backend"], settings)
        names = [step["backend"] for step in self._attempts]
        if not names and row["backend_url"]:
            names = [backend_name(row["backend_url"], settings)]
        self.backends = list(dict.fromkeys(names))

    @property
    def ended_at(self) -> float:
        last = max((step["at"] + step["seconds"] for step in self.steps), default=0)
        seconds = (self._row["queue_time"] or 0) + (self._row["gen_time"] or 0)
        return float(self._row["timestamp"] + max(last, seconds))

    @property
    def silence(self) -> float:
        """The seconds until its first token, or until its end if it had none."""
        row = self._row
        return float((row["queue_time"] or 0) + (row["first_token_time"] or row["gen_time"] or 0))

    @property
    def troubles(self) -> list[str]:
        """It was moved if it was tried again after a failure, or changed its backend. It was cut if
        it failed after its first token, or reached a limit on its length."""
        last = self._attempts[-1] if self._attempts else {}
        was_moved = any(
            step["ended"] == "failed"
            or (step["ended"] != "completed" and step["backend"] != after["backend"])
            for step, after in pairwise(self._attempts)
        )
        broke_off = self._row["outcome"] == "failed" and self._row["first_token_time"] is not None
        was_cut = broke_off or last.get("finish_reason") == "length"
        return ["moved"] * was_moved + ["cut"] * was_cut
