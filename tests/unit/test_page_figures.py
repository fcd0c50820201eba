"""The charts and figures on the pages."""

import re

from llm_server.routes.pages.formats import chart, compact, duration, moment


def test_columns_are_in_proportion_under_a_round_top():
    def drawn(*values):
        return chart([str(at) for at in range(len(values))], {"requests": values}, "")

    assert re.findall(r'height="([\d.]+)%"', drawn(0, 1, 150, 290)) == ["1.0", "50.0", "96.7"]
    tops = [re.search('"end">([^<]+)', drawn(most))[1] for most in (0, 7, 99, 100, 1001)]
    assert tops == ["2", "10", "100", "100", "1.6k"]


def test_figures_round_into_the_next_unit():
    seconds = (0.0421, 0.9999, 59.7, 3599.9, 90000)

    assert list(map(duration, seconds)) == ["42 ms", "1 s", "1 min 0 s", "1 h 0 min", "1 d 1 h"]
    assert list(map(compact, (999, 1250, 999_999))) == ["999", "1.25k", "1M"]
    assert moment(1e30) == "9999-12-31 23:59:59"
