import random
from datetime import UTC, datetime
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.baselines.calendar import DAY, HOUR, MINUTE, Calendar
from common.baselines.sizes import (
    Size,
    State,
    alert_periods,
    is_news,
    judge_newest,
    judge_sizes,
    with_feedback,
)
from common.baselines.values import Feedback
from common.baselines.wording import describe_size, size_headline
from tests.support.series import START, US, appended, daily, looked_at_hourly, on_change, rebuilt

NONE = Calendar()


def day(number, hours=0):
    return START + number * DAY + hours * HOUR


def office(days=70, changes=None, noise=0.03):
    """5,000 rows on weekdays and 1,500 on weekends. `changes` multiplies the loads of some days."""
    return daily(
        lambda n, date: (5000 if date.weekday() < 5 else 1500) * (changes or {}).get(n, 1), days, noise=noise
    )


def flat(rows, days=70, changes=None, noise=0.01):
    return daily(lambda n, _: rows * (changes or {}).get(n, 1), days, noise=noise)


def alerts(sizes, calendar=NONE, **options):
    """Each alert's first and last day."""
    periods = alert_periods(judge_sizes(sizes, calendar, **options))
    return [tuple(at and round((at - START) / DAY, 2) for at in period) for period in periods]


def said(sizes, at, **options):
    return describe_size(judge_sizes([size for size in sizes if size.at <= at], NONE, **options)[-1])


def closed(sizes, at, feedback):
    return with_feedback(sizes, [(at, feedback)])


def moved(sizes, at, rows):
    """The same table with so many more rows from this time."""
    return [size._replace(value=size.value + rows) if size.at >= at else size for size in sizes]


def stream(times, rate=lambda at: 1000):
    """A table that grows all the time by `rate` rows an hour, seen at these times."""
    chance, total, sizes = random.Random(1), 0, [Size(times[0], 0)]
    for before, at in pairwise(times):
        steps = max(1, round((at - before) / (10 * MINUTE)))
        hours = (at - before) / HOUR / steps
        rows = sum(rate(before + (step + 0.5) * hours * HOUR) * hours for step in range(steps))
        total += round(rows * chance.gauss(1, 0.03))
        sizes.append(Size(at, total))
    return sizes


def busy_by_day(at):
    return 3000 if 8 <= at % DAY / HOUR < 20 else 1000


# Loads


@pytest.mark.parametrize(
    ("share", "sentence"),
    [
        (0.3, "added only 1,459 rows; Tuesdays usually add 4,700 to 5,500"),
        (2, "added 9,727 rows, far more than usual; Tuesdays usually add 4,700 to 5,500"),
        (
            0,
            "has had 200,926 rows since 2024-02-19 06:00 UTC; "
            "it usually changes every day, and was due by 2024-02-20 05:55 UTC",
        ),
    ],
)
def test_an_odd_load_alerts_at_once_and_says_what_was_expected(share, sentence):
    sizes = appended(office(changes={50: share}))
    assert alerts(sizes) == [(50, 51)]
    assert said(sizes, day(50)) == sentence


def test_a_fault_does_not_change_what_is_called_usual():
    judged = judge_sizes(appended(flat(1000, 20, {17: 0.4})), NONE)[18]
    assert 900 < judged.band.usual_low < 1000 < judged.band.usual_high < 1100


def test_an_extra_look_before_the_usual_daily_one_finds_nothing_late():
    sizes = appended(flat(1000, 30))
    for hours, expected in ((22.5, []), (23.5, []), (24, [(30, None)])):
        assert alerts([*sizes, Size(day(29, hours), sizes[-1].value)]) == expected


def test_a_headline_says_what_is_wrong():
    judged = judge_sizes(appended(office(changes={43: 0.3, 50: 2})), NONE)
    assert size_headline(judged[43]).startswith("added only 1,")
    assert size_headline(judged[50]) == "added 9,727 rows, far more than usual"


def test_a_day_off_may_be_like_any_day_of_the_week():
    friday_after_thanksgiving, memorial_day = 333, 147
    for share, expected in ((0.3, []), (0.1, [(333, 334)])):
        assert alerts(appended(office(340, {friday_after_thanksgiving: share})), US) == expected
    leisure = daily(lambda n, date: 3000 if date.weekday() > 4 or n == memorial_day else 1000, 150)
    assert alerts(appended(leisure), US) == [] != alerts(appended(leisure))


def test_an_odd_hour_of_a_noisy_table_must_be_extreme_or_last():
    def odd_hours(*shares):
        chance, changes = random.Random(0), dict(enumerate(shares, 700))
        usual = [1000 * chance.lognormvariate(0, 0.08) for _ in range(740)]
        loads = [
            (day(0, n), round(1000 * changes[n] if n in changes else rows)) for n, rows in enumerate(usual)
        ]
        periods = alert_periods(judge_sizes(appended(loads), NONE))
        return [tuple((at - day(0, 700)) / HOUR for at in period) for period in periods]

    assert odd_hours(0.45) == []
    assert odd_hours(0.1) == [(0, 1)]
    assert odd_hours(0.45, 0.45, 0.45, 0.45) == [(2, 4)]
    assert len(odd_hours(*[0.2] * 12)) == 1  # The return to the usual rows is no second alert.


@pytest.mark.parametrize("share", [0, 0.4])
@pytest.mark.parametrize(("catches_up", "words"), [(True, "came"), (False, "did not come")])
def test_the_closing_says_whether_the_missing_rows_came(share, catches_up, words):
    sizes = appended(office(changes={50: share, 51: 2 - share if catches_up else 1}))
    assert alerts(sizes) == [(50, 51)]
    assert said(sizes, day(51)).endswith(f"; the missing rows {words}")


def test_after_a_gap_the_closing_does_not_say_whether_the_missing_rows_came():
    sizes = appended(flat(1000, 56, {50: 0, 51: 2}))
    del sizes[51:55]
    assert alerts(sizes) == [(50, 55)] and "missing" not in said(sizes, day(55))


def test_missing_rows_may_come_two_loads_later_but_only_once():
    assert alerts(appended(office(changes={49: 0, 51: 2, 52: 2}))) == [(49, 50), (52, 53)]


def test_a_rerun_that_completes_a_load_closes_its_alert_and_one_that_repeats_it_opens_one():
    for share, rows, expected in ((0.5, 2500, [(50, 50.12)]), (1, 5000, [(50.12, 51)])):
        sizes = appended(office(changes={50: share}))
        sizes = moved(sorted([*sizes, Size(day(50, 3), sizes[50].value)]), day(50, 3), rows)
        assert alerts(sizes) == expected


def test_removing_duplicates_closes_the_alert_and_is_no_drop():
    sizes = appended(office(changes={50: 3}))
    assert alerts(moved(sizes, day(51), -10_000)) == [(50, 51)]


@pytest.mark.parametrize("factor", [0.01, 0.3, 3, 100])
def test_a_new_level_pages_once_and_is_then_watched(factor):
    changes = dict.fromkeys(range(50, 110), factor)
    [(opened, ended)] = alerts(appended(office(110, changes)))
    assert opened == 50 and ended <= 58
    assert alerts(appended(office(110, changes | {86: factor / 2.5})))[1:] == [(86, 87)]


@pytest.mark.parametrize("days", [2, 4, 6])
def test_the_end_of_a_long_fault_is_no_new_alert(days):
    [(opened, ended)] = alerts(appended(office(changes=dict.fromkeys(range(50, 50 + days), 0.3))))
    assert opened == 50 and min(days, 4) <= ended - opened <= days


def test_loads_that_grow_steadily_stay_quiet():
    assert alerts(appended(daily(lambda n, _: 100 * 1.03**n, 200))) == []


def test_a_month_end_pages_once_and_is_then_expected():
    def loads(missing=None):
        return daily(lambda n, date: 20_000 if date.day == 1 and n != missing else 5000, 200)

    assert alerts(appended(loads())) == [(31, 32)]
    assert alerts(appended(loads(missing=121))) == [(31, 32), (121, 122)]


def test_another_day_of_the_month_is_expected_after_two_times():
    assert alerts(appended(daily(lambda _, date: 20_000 if date.day == 15 else 5000, 200))) == [
        (14, 15),
        (45, 46),
    ]


def test_small_counts_vary_by_chance_but_a_long_silence_does_not():
    chance = random.Random(0)
    loads = [(day(n), sum(chance.random() < 0.03 for _ in range(100)) * (n < 300)) for n in range(320)]
    [(opened, ended)] = alerts(appended(loads))
    assert 300 < opened < 308 and ended is None


def test_one_row_a_day_is_not_left_to_chance():
    assert alerts(appended(flat(1, changes={50: 0}, noise=0))) == [(50, 51)]


def test_a_holiday_may_bring_few_rows_but_not_none():
    memorial_day = (datetime(2024, 5, 27, 6, tzinfo=UTC).timestamp() - START) / DAY
    quiet, empty = (appended(office(160, {memorial_day: share})) for share in (0.2, 0))
    assert alerts(quiet, US) == []
    assert alerts(quiet) == alerts(empty, US) == [(memorial_day, memorial_day + 1)]
    # A table that is the same on every day of the week has no holidays.
    assert alerts(appended(flat(5000, 160, {memorial_day: 0.5})), US) == [(memorial_day, memorial_day + 1)]


def test_the_end_of_the_year_is_quiet_and_january_is_no_surprise():
    quiet = {number: 0.3 if number % 7 < 5 else 0.7 for number in range(358, 367)}
    assert alerts(appended(office(380, quiet)), US) == []


def test_it_says_until_when_it_learns():
    assert said(appended(office()), day(3)).endswith("; learning until 15 Jan")
    assert alerts(appended(office(13, {9: 0.4}))) == []


def test_sensitivity_and_direction_choose_what_alerts():
    sizes = appended(office(changes={45: 0.65, 52: 0.5, 57: 0, 64: 4}))

    def opened(**options):
        return [first for first, _ in alerts(sizes, **options)]

    assert opened(sensitivity="high") == [45, 52, 57, 64]
    assert opened() == [52, 57, 64]
    assert opened(sensitivity="low") == [57, 64]
    assert (opened(direction="low"), opened(direction="high")) == ([52, 57], [64])


# When the table is looked at


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("share", [0, 0.5, 2])
def test_hourly_looks_find_an_odd_nightly_load_within_hours(parts, share):
    [(opened, ended)] = alerts(looked_at_hourly(office(changes={50: share}), parts))
    assert 50 <= opened <= 50.25 and 51 <= ended <= 51.25


def test_a_load_at_about_midnight_keeps_its_weekday():
    assert (
        alerts(looked_at_hourly([(at - 7 * HOUR, rows) for at, rows in office(changes={50: 0.5})]))[0][0] > 49
    )
    assert alerts(looked_at_hourly([(at - 7 * HOUR, rows) for at, rows in office()])) == []


@pytest.mark.parametrize("hours", [5, 20, 26, 50, 24 * 9])
def test_downtime_is_not_an_anomaly(hours):
    nightly = looked_at_hourly(office())
    always = stream([day(0, hour) for hour in range(45 * 24)], busy_by_day)
    for sizes, start in ((nightly, day(46, -1)), (nightly, day(48, 3)), (always, day(30, 3))):
        assert alerts([size for size in sizes if not start < size.at < start + hours * HOUR]) == []


def test_a_load_that_was_missed_during_downtime_is_still_missing():
    sizes = looked_at_hourly(office(changes={50: 0, 51: 0}))
    assert alerts([size for size in sizes if not day(49, 5) < size.at < day(51, 6)])[0][0] == 51.25


def test_a_table_that_is_measured_only_on_weekdays_is_judged_on_mondays_too():
    sizes = appended(flat(5000, changes={56: 0, 55: 0.5}))
    assert alerts([size for number, size in enumerate(sizes) if number % 7 < 5]) == [(56, 57)]


@pytest.mark.parametrize("step", [10 * MINUTE, HOUR, 6 * HOUR, DAY])
def test_extra_and_uneven_looks_at_a_table_that_always_grows_stay_quiet(step):
    chance = random.Random(2)
    count = int((21 if step < HOUR else 45) * DAY // step)
    times = [START + (n + chance.uniform(-0.04, 0.04)) * step for n in range(count)]
    times += [chance.uniform(times[0], times[-1]) for _ in range(25)]
    assert alerts(stream(sorted(times), busy_by_day)) == []


def test_daily_history_protects_a_table_once_it_is_looked_at_hourly():
    times = [*(day(n) for n in range(40)), *(day(40, hour) for hour in range(45 * 24))]
    assert alerts(stream(times, busy_by_day)) == []
    [(opened, _)] = alerts(stream(times[:200], lambda at: busy_by_day(at) * (0.3 if at > day(43) else 1)))
    assert opened <= 44.5


def test_a_look_before_the_usual_daily_one_does_not_find_the_table_late():
    sizes = appended(office())
    assert alerts(sorted([*sizes, Size(day(50, 20), sizes[50].value)])) == []


def test_a_change_of_the_clocks_stays_quiet():
    nightly = [(at + HOUR * (at > day(50)), rows) for at, rows in office()]
    hourly = stream(
        [day(0, hour) for hour in range(60 * 24)], lambda at: busy_by_day(at - HOUR * (at > day(40)))
    )
    assert alerts(looked_at_hourly(nightly)) == alerts(hourly) == []


@pytest.mark.parametrize("hours", [4, 16, 21])
def test_a_few_rows_added_by_hand_are_not_a_small_load(hours):
    assert alerts(moved(looked_at_hourly(office()), day(50, hours), 3)) == []


# Total sizes


def test_a_table_that_shrank_stays_open_until_its_size_returns():
    sizes = moved(appended(office()), day(50), -100_000)
    assert alerts(sizes) == [(50, None)]
    assert said(sizes, day(50)) == "shrank to 105,789 rows; it had 200,926 before"
    assert alerts(moved(sizes, day(60), 100_000)) == [(50, 60)]


def test_an_accepted_purge_may_repeat_but_a_larger_loss_alerts():
    sizes = moved(moved(appended(office(110)), day(50), -60_000), day(80), -60_000)
    sizes = closed(moved(sizes, day(100), -200_000), day(51, 2), Feedback.EXPECTED)
    assert alerts(sizes) == [(50, 51), (100, None)]


def test_a_drop_from_long_before_the_monitor_is_taken_as_it_is():
    sizes = moved(appended(office()), day(50), -100_000)
    assert not judge_newest(sizes, NONE, watched_since=day(69))[0].is_anomaly
    assert judge_newest(sizes, NONE, watched_since=day(53))[0].state == State.SHRANK


def test_a_rebuilt_table_is_judged_by_its_total():
    assert alerts(rebuilt(flat(10**5, changes={40: 0.8, 50: 1.3}))) == [(40, 41), (50, 51)]
    smaller = rebuilt(flat(10**5, changes=dict.fromkeys(range(40, 70), 0.5) | {60: 0.25}))
    assert alerts(smaller) == [(40, None)]
    assert alerts(closed(smaller, day(42), Feedback.EXPECTED)) == [(40, 42), (60, 61)]


def test_a_table_that_is_updated_in_place_is_never_unchanged_but_must_keep_its_rows():
    sizes = moved([Size(day(n), 800) for n in range(70)], day(20), 2)
    assert alerts(sizes) == []
    assert alerts(moved(sizes, day(50), -802)) == alerts(moved(sizes, day(50), 802)) == [(50, None)]


# What people say


def test_a_load_that_was_closed_as_expected_does_not_page_again():
    sizes = looked_at_hourly(office(changes={50: 0.4, 58: 0.4, 65: 0.1}))
    assert [int(first) for first, _ in alerts(sizes)] == [50, 58, 65]
    taught = alerts(closed(sizes, day(50, 5), Feedback.EXPECTED))
    assert [(int(first), int(last)) for first, last in taught] == [(50, 50), (65, 66)]


def test_a_pause_that_was_closed_as_expected_may_repeat_on_that_weekday():
    sizes = looked_at_hourly(office(changes={48: 0, 55: 0, 59: 0}))
    taught = alerts(closed(sizes, day(48, 8), Feedback.EXPECTED))
    assert [(int(first), int(last)) for first, last in taught] == [(48, 48), (59, 60)]


def test_confirmed_faults_never_become_normal():
    sizes = appended(office(changes=dict.fromkeys(range(50, 70), 0.3)))
    sizes = with_feedback(sizes, [(day(n, 1), Feedback.FAULT) for n in range(50, 69)])
    assert judge_sizes(sizes, NONE)[-1].state == State.SMALL_LOAD


def test_only_another_kind_of_problem_is_news():
    assert is_news(State.SMALL_LOAD, State.SHRANK)
    assert not is_news(State.SMALL_LOAD, State.UNCHANGED) and not is_news(State.SHRANK, State.SHRANK)


# Properties


@st.composite
def histories(draw):
    """A regular table, with faults, gaps, extra looks and feedback at random."""
    chance = random.Random(draw(st.integers(0, 10**6)))
    step, looks_per_load = draw(st.sampled_from([(DAY, 1), (6 * HOUR, 4), (HOUR, 1), (DAY, 7)]))
    is_rebuilt, trouble = draw(st.booleans()), draw(st.sampled_from([0.02, 0.1, 0.4]))
    at, total, sizes = START, 1000, []
    for look in range(draw(st.integers(1, 260))):
        rows = 1000 * chance.gauss(1, 0.05) * (look % looks_per_load == 0)
        if chance.random() < trouble:
            rows = chance.choice([0, 3, 400, 3000, -total / 2, -total, -5])
        total = round(max(0, (rows or total) if is_rebuilt else total + rows))
        at += step * (chance.choice([0.01, 0.4, 3]) if chance.random() < trouble else 1)
        sizes.append(Size(at, total))
    closings = [
        (chance.uniform(START, at), chance.choice(list(Feedback))) for _ in range(draw(st.integers(0, 6)))
    ]
    return sizes, closings


@settings(max_examples=60)
@given(histories(), st.data())
def test_no_judgement_sees_a_later_size_and_the_quick_way_agrees(history, data):
    sizes = with_feedback(*history)
    judgements = judge_sizes(sizes, US)
    for count in data.draw(st.lists(st.integers(1, len(sizes)), min_size=3, max_size=3)):
        assert judge_sizes(sizes[:count], US) == judgements[:count]
        assert judge_newest(sizes[:count], US)[0] == judgements[count - 1]
    assert all(describe_size(judged) for judged in judgements)


@settings(max_examples=60)
@given(histories())
def test_storing_only_changes_gives_the_same_judgements(history):
    sizes, _ = history
    every = {judged.at: judged for judged in judge_sizes(sizes, US)}
    assert all(judged == every[judged.at] for judged in judge_sizes(on_change(sizes), US))


@settings(max_examples=60)
@given(histories(), st.floats(0.001, 0.999))
def test_an_unchanged_table_keeps_its_state_until_its_next_review(history, share):
    sizes = with_feedback(*history)
    judged, review = judge_newest(sizes, US)
    at = judged.at + share * ((review or judged.at + 50 * DAY) - judged.at)
    if at > judged.at:
        assert judge_newest([*sizes, Size(at, sizes[-1].value)], US)[0].state == judged.state
