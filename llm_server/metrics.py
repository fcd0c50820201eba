"""Prometheus metrics, summed over a node's processes through files in a shared folder.

Labels hold only the names of APIs, outcomes, models and backends, so they are few and public.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest, values
from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector

from llm_server.generation import Json

_BUCKETS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_HISTOGRAMS = (
    ("queue_time", "queue_wait", "Time spent waiting for a slot."),
    ("first_token_time", "first_token", "Time from getting a slot to the first token."),
    ("gen_time", "generation", "Time from getting a slot to the end of the reply."),
)


class Gauge(NamedTuple):
    """A figure that is read when asked for, instead of being counted."""

    name: str
    text: str
    label: str  # empty for a gauge with a single value
    samples: Mapping[str, float]


class Metrics:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # The library's only switches for several processes are these two globals.
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(folder)
        values.ValueClass = values.MultiProcessValue(cache(os.getpid))  # type: ignore[no-untyped-call]
        # Cached, because finding a child by its labels costs more than counting.
        self._requests = cache(_counter("requests", "Requests.", "api", "model", "outcome").labels)
        self._tokens = cache(_counter("tokens", "Tokens.", "model", "kind").labels)
        self._failovers = _counter("failovers", "Replies moved to another backend.", "model")
        self._pauses = _counter("pauses", "Replies that made way for others.", "model")
        self._unchecked = _counter("moderation_unchecked", "Requests that moderation missed.")
        self._dropped = _counter("log_dropped_rows", "Rows that could not be journaled.")
        self._histograms = {
            column: cache(
                Histogram(
                    f"llm_server_{name}_seconds", text, ["model"], buckets=_BUCKETS, registry=None
                ).labels
            )
            for column, name, text in _HISTOGRAMS
        }

    def count_request(self, row: Json) -> None:
        model = row["model"]
        self._requests(row["api"], model, row["outcome"]).inc()
        if row["charged"]:
            self._tokens(model, "prompt").inc(row["prompt_tokens"])
            self._tokens(model, "response").inc(row["response_tokens"])
        for column, histogram in self._histograms.items():
            if row[column] is not None:
                histogram(model).observe(row[column])

    def count_failover(self, model: str) -> None:
        self._failovers.labels(model).inc()

    def count_pause(self, model: str) -> None:
        self._pauses.labels(model).inc()

    def count_unchecked(self) -> None:
        self._unchecked.inc()

    def count_dropped_row(self) -> None:
        self._dropped.inc()

    def render(self, gauges: Iterable[Gauge]) -> bytes:
        registry = CollectorRegistry()
        MultiProcessCollector(registry, str(self._folder))  # type: ignore[no-untyped-call]
        registry.register(_Gauges(gauges))
        return generate_latest(registry)


class _Gauges:
    def __init__(self, gauges: Iterable[Gauge]) -> None:
        self._gauges = gauges

    def collect(self) -> Iterator[Metric]:
        for name, text, label, samples in self._gauges:
            family = GaugeMetricFamily(f"llm_server_{name}", text, labels=[label] if label else [])
            for label_value, value in samples.items():
                family.add_metric([label_value] if label else [], value)
            yield family


def _counter(name: str, text: str, *labels: str) -> Counter:
    return Counter(f"llm_server_{name}", text, labels, registry=None)
