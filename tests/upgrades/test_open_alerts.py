"""What 0.2.0 left open goes on working. The rows are put into that release's shape, and migrated."""

import json
from datetime import UTC, datetime, timedelta
from importlib import import_module

import pytest
from django.apps import apps
from django.db import transaction

from alerts.models import Alert
from alerts.timers import send_due_notifications
from jobs.models import Job, Run
from tests.support.driver import run_event
from tests.support.recent import recent_run

KEPT_BY_0_2 = {"opened_at", "remind_every", "status", "troubles", "news"}
A_YEAR = 365 * 86400


@transaction.atomic
def migrate():
    import_module("jobs.migrations.0005_cap_times_dated_ahead").cap_times(apps, None)
    import_module("alerts.migrations.0004_note_when_open_alerts_paged").migrate_open_alerts(apps, None)


def as_released(moment, ahead):
    return [moment[0] + ahead, moment[1] + ahead, *moment[2:5]]


def downgrade(ahead=0):
    for alert in Alert.objects.all():
        state = json.loads(alert.memory)
        for pk, watch in state["watches"].items():
            state["watches"][pk] = {name: value for name, value in watch.items() if name in KEPT_BY_0_2}
            for trouble in watch["troubles"].values():
                trouble["moment"] = as_released(trouble["moment"], ahead)
        Alert.objects.filter(pk=alert.pk).update(memory=json.dumps(state))
    for job in Job.objects.all():
        job.successes = [as_released(moment, ahead) for moment in job.successes]
        job.unrecovered = {
            key: [as_released(held[0], ahead), held[1]] for key, held in job.unrecovered.items()
        }
        job.save()
    for run in Run.objects.all():
        later = timedelta(seconds=ahead)
        Run.objects.filter(pk=run.pk).update(
            started_at=run.started_at + later, ended_at=run.ended_at + later, has_steps=None
        )


@pytest.fixture
def later(time_machine):
    time_machine.move_to(datetime.now(UTC))
    return lambda **amount: time_machine.shift(timedelta(**amount))


@pytest.mark.parametrize("minutes_before_upgrade", [5, 20])
def test_an_alert_escalates_once(api, etl, hook, receiver, later, minutes_before_upgrade):
    lead = api.audience(f"{receiver.url}/lead")
    links = [{"audience": hook["id"]}, {"audience": lead["id"], "escalate_after_minutes": 15}]
    api.monitor(etl, audiences=links)
    api.push_runs(etl, run_event("load"))
    later(minutes=minutes_before_upgrade)
    send_due_notifications()
    downgrade()
    migrate()
    later(minutes=11)
    Alert.objects.update(due_at=datetime.now(UTC))
    send_due_notifications()
    api.push_runs(etl, run_event("load", "success"))
    assert receiver.types("/") == receiver.types("/lead") == ["alert.opened", "alert.closed"]


@pytest.mark.parametrize(
    ("stored", "next_run", "status"), [("failed", "success", "recovered"), ("success", "failed", "open")]
)
def test_a_run_that_was_stored_a_year_ahead_is_overtaken(api, etl, hook, later, stored, next_run, status):
    api.monitor(etl, hook)
    api.push_runs(etl, recent_run("load", stored))
    downgrade(ahead=A_YEAR)
    migrate()
    later(hours=1)
    api.push_runs(etl, recent_run("load", next_run))
    assert [alert["status"] for alert in api.list("alerts/")] == [status]
