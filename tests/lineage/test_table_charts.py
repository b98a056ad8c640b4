from itertools import accumulate
from random import Random

from common.baselines.calendar import DAY, Calendar
from common.baselines.sizes import Size, judge_sizes
from lineage.charts import history_charts

START = 1_767_268_800


def charts_of(counts, first_day=0):
    """`counts` has one size a day. None is a day with no look."""
    sizes = [Size(START + day * DAY, count) for day, count in enumerate(counts) if count is not None]
    charts = history_charts(judge_sizes(sizes, Calendar()), sizes, (), START + first_day * DAY, sizes[-1].at)
    return {chart.title: chart for chart in charts}


def loaded_daily(days):
    random = Random(1)
    return [random.randrange(4800, 5200) for _ in range(days)]


def test_a_small_load_lies_under_its_band_and_is_marked_on_both_charts():
    loads = [*loaded_daily(40), 1480, *loaded_daily(3)]
    added, rows = charts_of(list(accumulate(loads))).values()
    assert [point.value for point in added.points] == loads[1:]
    [odd] = added.anomalies
    assert odd.value == 1480 < odd.low < 4800
    assert odd.anomaly.startswith("added only 1,480 rows; ")
    assert [point.at for point in rows.anomalies] == [odd.at]


def test_a_rebuilt_table_has_its_band_on_the_total_and_a_lasting_drop_is_marked_once():
    charts = charts_of([*(100_000 + load for load in loaded_daily(40)), 50_000, 50_000, 50_000])
    assert list(charts) == ["Rows"]
    assert charts["Rows"].has_band
    assert [point.at for point in charts["Rows"].anomalies] == [START + 40 * DAY]


def test_days_without_a_look_are_a_gap():
    counts = list(accumulate(loaded_daily(30)))
    counts[10:20] = [None] * 10
    assert [point.value for point in charts_of(counts)["Rows"].points].count(None) == 1


def test_a_table_that_last_changed_before_the_period_still_has_a_line():
    points = charts_of([5, 7, *[None] * 60, 7], first_day=30)["Rows"].shown_points
    assert [(point.at, point.value) for point in points] == [(START + 30 * DAY, 7), (START + 62 * DAY, 7)]
