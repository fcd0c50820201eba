"""The one failure that benchmarks report without a traceback."""


class BenchmarkFailed(Exception):
    """A reply was wrong or a process misbehaved, so no figure from this run can be trusted."""
