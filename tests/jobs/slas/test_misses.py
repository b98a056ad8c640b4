from uuid import UUID

import pytest

from jobs.collection import set_schedule
from jobs.events import JobEvent, RunEvent
from jobs.models import Run
from jobs.models.integration import Cue, SourceState
from pipeline.deadlines.checker import check_jobs
from pipeline.intake.jobs import accept_events

DAILY = {"cron": "0 6 * * *", "finish_by": "07:00"}


def test_a_run_that_never_starts_misses_once_and_recovers_when_it_succeeds(day):
    day.sla(**DAILY, start_within_minutes=15)
    assert day.misses("06:14") == []
    text = "No run had started by Mon 02 Mar 06:15 UTC. One was due at Mon 02 Mar 06:00 UTC."
    assert day.misses("06:16") == [text]
    assert len(day.misses("07:01")) == 1
    day.run("late", "in_progress", "07:30")
    assert day.alerts() == ["open"]
    day.run("late", "success", "07:30", "07:40")
    assert day.alerts() == ["recovered"]


@pytest.mark.parametrize(
    ("status", "start", "end", "count"),
    [
        ("success", "06:01", "06:59", 0),
        ("success", "05:57", "05:58", 0),
        ("failed", "06:01", "06:20", 0),
        ("success", "05:00", "06:30", 1),
        ("success", "06:01", "07:02", 1),
        ("cancelled", "06:01", "06:20", 1),
        ("in_progress", "06:01", None, 1),
    ],
)
def test_only_the_due_run_finishing_in_time_meets_the_deadline(day, status, start, end, count):
    day.sla(**DAILY)
    day.run("one", status, start, end)
    assert len(day.misses("07:05")) == count


@pytest.mark.parametrize(
    "elsewhere",
    [("dev", "shop.marts"), ("prod", "shop.dbt_ada"), ("prod", "shop.marts (dbt source freshness)")],
)
def test_a_run_elsewhere_neither_meets_the_deadline_nor_recovers_its_miss(day, elsewhere):
    def succeed(time, target="prod", place="shop.marts"):
        run = RunEvent(JobEvent("load"), time, day.at(time), "success", target=target, place=place)
        day.clock.move_to(max(run.at, day.at("00:30")))
        accept_events(UUID(day.etl["id"]), [run])
        day.api.settle()

    succeed("2026-02-28T06:10")
    succeed("2026-03-01T06:10")
    day.sla(**DAILY)
    succeed("06:10", *elsewhere)
    [miss] = day.misses("07:05")
    assert miss.startswith("No regular run had started by Mon 02 Mar 07:00 UTC.")
    succeed("07:10", *elsewhere)
    assert day.alerts() == ["open"]
    succeed("07:20")
    assert day.alerts() == ["recovered"]


def test_a_later_run_does_not_hide_one_that_hangs(day):
    day.sla(cron="0 * * * *", finish_within_minutes=90)
    day.run("first", "success", "00:00", "00:40")
    day.run("stuck", "in_progress", "01:00")
    assert day.misses("01:35") == []
    day.run("next", "success", "02:00", "02:10")
    (miss,) = day.misses("02:31")
    assert miss.startswith("The run stuck, due at")


def test_each_run_is_timed_by_its_own_id(day):
    day.sla(max_duration_minutes=30)
    day.run("slow", "in_progress", "01:00")
    day.run("quick", "in_progress", "01:20")
    day.run("quick", "success", "01:20", "01:25")
    assert day.misses("01:29") == []
    assert ["slow" in miss for miss in day.misses("01:31")] == [True]
    day.run("slow", "success", "01:00", "02:00")
    assert len(day.misses("02:05")) == 1
    assert day.alerts() == ["recovered"]


def test_an_overrun_that_is_only_heard_of_at_its_end_is_reported(day):
    day.sla(max_duration_minutes=30)
    day.run("slow", "success", "01:00", "02:00")
    assert len(day.misses("02:01")) == 1


def test_with_no_deadline_a_run_must_start_in_each_interval(day):
    day.sla(interval_minutes=120)
    day.run("one", "in_progress", "01:50")
    assert day.misses("02:01") == []
    assert len(day.misses("04:01")) == 1


@pytest.mark.parametrize(
    ("date", "utc"), [("03-28", "06"), ("03-29", "05"), ("10-24", "05"), ("10-25", "06")]
)
def test_finish_by_follows_the_local_clock(day, date, utc):
    day.clock.move_to(day.at(f"2026-{date}T00:00"))
    day.sla(cron="30 2 * * *", finish_by="07:01", timezone="Europe/Paris")
    assert day.misses(f"2026-{date}T{utc}:00") == []
    assert len(day.misses(f"2026-{date}T{utc}:02")) == 1


def test_a_paused_job_does_not_miss_nor_owe_anything_on_resuming(day):
    day.sla(**DAILY, max_duration_minutes=10)
    day.run("held", "in_progress", "00:40")
    day.api.push_job(day.etl, "load", is_paused=True)
    assert day.misses("07:05") == day.misses("2026-03-03T07:05") == []
    day.api.push_job(day.etl, "load", is_paused=False)
    assert day.misses("2026-03-03T07:10") == []
    assert len(day.misses("2026-03-04T07:10")) == 1


def test_no_miss_is_declared_while_the_jobs_events_wait_in_the_inbox(day):
    day.sla(**DAILY)
    day.clock.move_to(day.at("06:50"))
    body = {"events": [day.event("one", "success", "06:00", "06:50")]}
    day.api.expect(202, "POST", "/ingest/v1/etl/runs", body, key=day.etl["key"])
    day.clock.move_to(day.at("07:30"))
    check_jobs()
    day.api.settle()
    assert day.misses("07:31") == []


def test_after_downtime_there_is_a_grace_period_and_one_miss(day):
    day.sla(cron="0 * * * *", finish_within_minutes=20)
    day.came_back("09:25")
    assert day.misses("09:26") == day.misses("09:34") == []
    (miss,) = day.misses("09:36")
    assert "09:00" in miss
    assert "Tocsin was not running" in miss


@pytest.mark.parametrize("answer", ["a run", "nothing", "silence"])
def test_a_collected_source_is_asked_first(day, answer):
    day.sla(**DAILY)
    set_schedule(day.etl["id"], 60)
    SourceState.objects.update(cursor=day.at("06:10"))
    assert day.misses("07:01") == day.misses("07:05") == []
    assert [cue.hint for cue in Cue.objects.all()] == [{}]
    if answer == "a run":
        day.run("one", "success", "06:15", "06:30")
    if answer != "silence":
        SourceState.objects.update(cursor=day.at("07:01"))
    assert len(day.misses("07:06")) == (answer == "nothing")
    found = {"a run": [], "nothing": [False], "silence": [True]}[answer]
    assert ["did not answer" in miss for miss in day.misses("07:20")] == found


def test_a_dbt_run_on_its_own_target_recovers_a_miss(day, api):
    dbt = api.integration("dbt-core")
    api.monitor(dbt)

    def run(start):
        times = {"started_at": day.at(start).isoformat(), "at": day.at(start).isoformat()}
        api.push_dbt(dbt, {}, invocation={"id": start, "target": "prod", **times}, ending={"failed": False})

    run("00:10")
    api.create("slas/", job=api.list("jobs/?name=nightly")[0]["id"], **DAILY)
    assert len(day.misses("07:05")) == 1
    run("07:10")
    assert day.alerts() == ["recovered"]


def test_a_due_time_from_before_our_return_is_not_judged_in_the_grace_period(day):
    day.sla(cron="* * * * *", start_within_minutes=1)
    day.came_back("08:00:10")
    assert day.misses("08:02:05") == []
    (miss,) = day.misses("08:02:35")
    assert "due at Mon 02 Mar 08:01" in miss


def test_a_run_of_reduced_work_does_not_meet_a_deadline(day):
    day.sla(**DAILY)
    day.run("one", "success", "06:01", "06:02")
    Run.objects.update(subset="empty")
    assert len(day.misses("07:05")) == 1
