"""The charts and figures on the pages."""

from llm_server.routes.pages.formats import columns, compact, duration, moment


def test_columns_are_in_proportion_under_a_round_top():
    chart = columns([0, 1, 150, 290])

    assert chart.top == 300
    assert [column.height for column in chart.columns] == [0, 1, 50, 96.67]
    assert [columns([most]).top for most in (0, 7, 99, 100, 1001)] == [2, 10, 100, 100, 1600]


def test_figures_round_into_the_next_unit():
    seconds = (0.0421, 0.9999, 59.7, 3599.9, 90000)

    assert list(map(duration, seconds)) == ["42 ms", "1 s", "1 min 0 s", "1 h 0 min", "1 d 1 h"]
    assert list(map(compact, (999, 1250, 999_999))) == ["999", "1.25k", "1M"]
    assert moment(1e30) == "9999-12-31 23:59:59"
