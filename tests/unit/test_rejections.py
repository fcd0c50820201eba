"""What is kept of requests that cost their sender nothing."""

import json
from types import SimpleNamespace

from llm_server.config.schema import Settings
from llm_server.workers.rejections import RejectionLimiter
from tests.support.stored import make_row

ROW = make_row(headers="h" * 20_000, request_url="u" * 4000, charged=False)


def new_tally():
    return RejectionLimiter(SimpleNamespace(settings=Settings(refusals_per_minute=50)))


def test_rows_lose_their_text_and_then_are_only_counted():
    tally = new_tally()

    kept = [row for _ in range(80) if (row := tally.to_store("a", ROW))]

    assert (len(kept), kept[0], kept[-1]["headers"]) == (50, ROW, None)
    assert tally.to_store("b", ROW) == ROW
    assert [json.loads(row["parameters"]) for row in tally.end_window()] == [{"repeats": 30}]
    assert tally.to_store("a", ROW) == ROW


def test_any_number_of_addresses_leave_a_bounded_number_of_rows_that_count_them_all():
    tally = new_tally()

    kept = [row for number in range(30_000) if (row := tally.to_store(str(number), ROW))]
    sums = tally.end_window()

    assert len(kept) == 20 * 50
    assert len(sums) <= 10_000
    assert len(kept) + sum(json.loads(row["parameters"])["repeats"] for row in sums) == 30_000
