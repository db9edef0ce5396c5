import pytest
from hypothesis import given
from hypothesis import strategies as st

from ageval.report import charts
from ageval.report.overview import Overview
from tests.support.records import store_run


@given(st.lists(st.tuples(st.floats(0.001, 1e5), st.sampled_from(["PASS", "FAIL", "ERROR"])), min_size=2, max_size=60))
def test_a_histogram_holds_every_attempt_within_its_frame(samples):
    chart = charts.histogram(samples, str)
    top = int(chart.y_ticks[-1].label)
    assert sum(bar.height for bar in chart.bars) * top / (charts.BOTTOM - charts.TOP) == pytest.approx(
        len(samples), abs=0.5
    )
    assert all(charts.LEFT <= bar.x < bar.x + bar.width <= charts.RIGHT and bar.y >= charts.TOP for bar in chart.bars)


def test_nothing_is_drawn_where_there_is_nothing_to_see(tmp_path):
    assert charts.histogram([(0, "PASS"), (0, "FAIL")], str) is None
    assert charts.k_chart(Overview(store_run(tmp_path, {"a": "P", "b": "F"})).summary) is None


def test_the_curves_are_the_run_s_figures(tmp_path):
    any_of, all_of = charts.k_chart(Overview(store_run(tmp_path, {"a": "PF", "b": "FP"})).summary).curves
    middle = (charts.TOP + charts.BOTTOM) / 2
    assert [(point.x, point.y) for point in any_of.points] == [(charts.LEFT, middle), (charts.RIGHT, charts.TOP)]
    assert [(point.x, point.y) for point in all_of.points] == [(charts.LEFT, middle), (charts.RIGHT, charts.BOTTOM)]
