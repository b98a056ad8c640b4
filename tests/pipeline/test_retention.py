from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest
from auditlog.models import LogEntry
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, models
from django.test.utils import CaptureQueriesContext
from django_q.models import Task

from audiences.models import Delivery, Recipient
from config.environment import days_setting
from pipeline.models import Handoff
from pipeline.retention import prune
from tests.support.driver import run_event
from tests.support.table_monitors import Shop

# The tables that retention leaves alone, by the reason why they do not grow with time.
MADE_BY_PEOPLE = """
    access.AccountSettings access.Domain access.Key access.Team access.User account.EmailAddress
    account.EmailConfirmation alerts.OwnerPreference audiences.Audience audiences.Capability
    audiences.Report audiences.Subscription auth.Group auth.Permission
    contenttypes.ContentType django_q.Schedule guardian.GroupObjectPermission guardian.UserObjectPermission
    jobs.Integration jobs.Sla lineage.DbtLink lineage.Warehouse monitors.Monitor monitors.MonitorAudience
    monitors.Namespace monitors.VolumeRule socialaccount.SocialAccount socialaccount.SocialApp
    socialaccount.SocialToken
"""
A_FEW_FOR_EACH_JOB_TABLE_OR_SETTING = """
    access.ProviderSession access.Revision alerts.DbtGroup alerts.UnownedFailure audiences.DigestProgress
    audiences.Pace jobs.Job jobs.JobTag jobs.JobTiming jobs.SourceState jobs.Task lineage.QueryLog
    lineage.QueryTally lineage.Receipt monitors.VolumeResult
"""
DELETED_WHEN_DONE = "access.Deletion django_q.OrmQ jobs.Cue"
KEPT_SO_THAT_NOTHING_ALERTS_TWICE = "alerts.PrunedFailure"


def test_pruning_spares_open_alerts_and_lets_no_old_event_alert_again(api, etl, hook, receiver, time_machine):
    api.monitor(etl, hook)
    over = run_event("mended", tasks={"a": "failed"})
    api.push_runs(etl, over, run_event("mended", "success", tasks={"a": "success"}), run_event("broken"))
    receiver.requests.clear()

    time_machine.move_to(datetime.now(UTC) + timedelta(days=500))
    prune()
    assert [alert["job_names"] for alert in api.list("alerts/")] == [["broken"]]
    assert [len(api.list(path)) for path in ("failures/", "runs/", "steps/")] == [1, 1, 0]
    assert Delivery.objects.count() == 1

    api.push_runs(etl, over)
    assert receiver.requests == []
    api.push_runs(etl, run_event("broken", "success"))
    assert receiver.types() == ["alert.closed"]


def test_a_removed_recipient_is_deleted_once_no_alert_needs_it(api, etl, hook, receiver, time_machine):
    def labels_after(days):
        time_machine.move_to(datetime.now(UTC) + timedelta(days=days))
        prune()
        return {recipient.label.partition("@")[0] for recipient in Recipient.objects.filter(channel="email")}

    api.monitor(etl, hook)
    api.push_runs(etl, run_event("broken"))
    api.patch(f"audiences/{hook['id']}/", recipients=[])
    team, gone = api.audience("stays@example.com", "back@example.com"), api.audience("gone@example.com")
    api.patch(f"audiences/{team['id']}/", recipients=team["recipients"][:1])
    api.expect(204, "DELETE", f"audiences/{gone['id']}/")
    assert labels_after(500) == labels_after(89) == {"stays", "back", "gone"}

    api.patch(f"audiences/{team['id']}/", recipients=team["recipients"])
    api.patch(f"audiences/{team['id']}/", recipients=team["recipients"][:1])
    assert labels_after(2) == {"stays", "back"}

    api.push_runs(etl, run_event("broken", "success"))
    assert receiver.types() == ["alert.opened", "alert.closed"]
    entries = LogEntry.objects.count()
    assert labels_after(91) == {"stays"}
    assert (Recipient.objects.count(), LogEntry.objects.count()) == (1, entries)


def test_the_history_is_kept_unless_a_period_is_set(api, settings, time_machine):
    api.audience(name="old")
    time_machine.move_to(datetime.now(UTC) + timedelta(days=5000))
    api.audience(name="new")
    names = LogEntry.objects.filter(content_type__model="audience").values_list("object_repr", flat=True)
    prune()
    assert set(names.all()) == {"old", "new"}

    settings.TOCSIN_KEEP_DAYS = settings.TOCSIN_KEEP_DAYS | {"history": 365}
    prune()
    assert set(names.all()) == {"new"}


def test_a_run_with_old_dates_is_kept_between_its_events(api, etl):
    api.push_runs(etl, run_event("load", "in_progress", run="r", tasks={"a": "success"}))
    prune()
    api.push_runs(etl, run_event("load", "success", run="r"))
    assert [step["source_id"] for step in api.list("steps/")] == ["a"]


def test_every_table_is_pruned_or_has_a_reason_not_to_be(api, etl, hook, receiver, time_machine):
    shop = Shop(api, time_machine, receiver, hook)
    shop.add("orders")
    shop.watch()
    api.push_runs(etl, run_event("load"))
    with CaptureQueriesContext(connection) as queries:
        prune()
    searched = {
        query["sql"].partition(" FROM ")[2].split('"')[1] for query in queries if '"pk"' in query["sql"]
    }

    def is_pruned(model):
        """With a parent, it counts only if every row has one."""
        keys = [field for field in model._meta.fields if field.is_relation and not field.null]
        parents = [key.related_model for key in keys if key.remote_field.on_delete is models.CASCADE]
        return model._meta.db_table in searched or any(map(is_pruned, parents))

    kept = {model._meta.label for model in apps.get_models() if not is_pruned(model)}
    reasons = (
        MADE_BY_PEOPLE,
        A_FEW_FOR_EACH_JOB_TABLE_OR_SETTING,
        DELETED_WHEN_DONE,
        KEPT_SO_THAT_NOTHING_ALERTS_TWICE,
    )
    # `expire_edges` deletes the lineage graph's rows.
    assert kept == {*" ".join(reasons).split(), "lineage.Edge", "lineage.Node"}


def test_results_of_trials_and_records_of_failed_tasks_expire(admin_user, time_machine):
    time_machine.move_to(now := datetime.now(UTC))
    Handoff.leave(admin_user, uuid4(), "a row of the user's table")
    Task.objects.create(id="1", name="failed", func="f", started=now, stopped=now, success=False)
    for age, left in (
        (timedelta(minutes=59), (1, 1)),
        (timedelta(minutes=61), (0, 1)),
        (timedelta(91), (0, 0)),
    ):
        time_machine.move_to(now + age)
        prune()
        assert (Handoff.objects.count(), Task.objects.count()) == left


@pytest.mark.parametrize("text", ["0", "-1", "90d", "9999999"])
def test_a_period_that_would_delete_everything_or_nothing_is_refused(monkeypatch, text):
    monkeypatch.setenv("SOME_DAYS", text)
    with pytest.raises(ImproperlyConfigured, match="SOME_DAYS must be a whole number of days"):
        days_setting("SOME_DAYS", 90)
