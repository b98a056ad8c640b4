"""Runs in the shell of an upgraded installation, and takes the demo's open alerts through to their end."""

import json
from datetime import timedelta

import time_machine
from django.utils import timezone

from alerts.models import Alert, Failure, Silence
from alerts.timers import review_edits, send_due_notifications
from audiences.models import Delivery
from jobs.conditions import LEARNED_CONDITIONS
from jobs.models import Job
from lineage.models import Table
from monitors.models import ScheduledRule, TableResult
from pipeline.deadlines.checker import check_jobs
from pipeline.drain import drain_once
from pipeline.inbox import accept
from pipeline.intake.jobs import RUNS
from pipeline.scheduled_monitors import run_due_rules
from tests.support.driver import run_event


def check_open_alerts(holds_a_table=False):
    with time_machine.travel(Alert.objects.latest("opened_at").opened_at, tick=False) as clock:
        seen = set(Delivery.objects.values_list("pk", flat=True))

        def messages_after(alert, **time):
            """Lets time pass, and returns the alert's new messages as (type, channel) pairs."""
            clock.shift(timedelta(**time))
            review_edits()
            send_due_notifications()
            new = Delivery.objects.filter(alert_id=alert.pk).exclude(pk__in=seen)
            rows = list(new.values_list("pk", "message", "recipient__channel"))
            seen.update(pk for pk, _, _ in rows)
            return sorted((message["type"], channel) for _, message, channel in rows)

        check_escalating_alert(messages_after, holds_a_table)
        check_silenced_alert(messages_after)


def check_job_timing():
    """Every stored job is learned, and no stored monitor starts to alert on late jobs or slow runs."""
    with time_machine.travel(Alert.objects.latest("opened_at").opened_at + timedelta(days=2), tick=False):
        check_jobs(seconds=60)
        drain_once()
    assert not Job.objects.filter(timing=None).exists()
    assert Job.objects.filter(timing__is_late=True).exists()
    assert not Failure.objects.filter(condition__in=LEARNED_CONDITIONS).exists()


def check_learned_state():
    """Judging the stored history again finds what the release found, and notifies nobody again."""

    def state():
        results = TableResult.objects.filter(rule__monitor__type="table").values_list("pk", "state")
        return set(results), set(Alert.objects.values_list("pk", "status")), Delivery.objects.count()

    before, latest = state(), Alert.objects.latest("opened_at").opened_at
    assert {"breached", "passing"} <= {own for _, own in before[0]}
    with time_machine.travel(latest + timedelta(seconds=30), tick=False):
        rule = ScheduledRule.objects.filter(monitor__type="table").first()
        Table.objects.update(stored_at=timezone.now())
        ScheduledRule.objects.filter(monitor__type="table").update(due_at=timezone.now())
        run_due_rules(rule.warehouse_id)
        check_jobs(seconds=60)
        drain_once()
        assert ScheduledRule.objects.get(pk=rule.pk).last_run_at == timezone.now()
    assert state() == before


def check_escalating_alert(messages_after, holds_a_table):
    """Its monitor notifies Teams and email at once, and SMS after 15 minutes. The release had sent all."""
    alert = open_alert_of("payments_sync")
    assert messages_after(alert, minutes=1) == []
    push("payments_sync", "failed", another_task="failed")
    assert messages_after(alert, minutes=14) == [("alert.updated", "email"), ("alert.updated", "teams")]
    assert messages_after(alert, minutes=2) == [("alert.updated", "sms")]
    push("ledger_reconcile", "success", check_totals="success")
    push("payments_sync", "success", fetch_charges="success", another_task="success")
    if holds_a_table:  # The table below the job is still stale, and its monitor notifies Teams and email too.
        assert messages_after(alert, minutes=1) == [("alert.closed", "sms")]
        active = Alert.objects.get(pk=alert.pk).state.monitors.values()
        stale = {str(pk) for pk in alert.origins.exclude(table=None).values_list("table", flat=True)}
        assert {failure.origin for own in active for failure in own.failures.values()} == stale != set()
        return
    assert messages_after(alert, minutes=1) == [("alert.closed", name) for name in ("email", "sms", "teams")]
    assert Alert.objects.get(pk=alert.pk).status == "recovered"


def check_silenced_alert(messages_after):
    alert, silence = open_alert_of("support_tickets_sync"), Silence.objects.get()
    assert messages_after(alert, minutes=1) == []
    opening = messages_after(alert, seconds=(silence.ends_at - timezone.now()).total_seconds() + 1)
    assert opening and {kind for kind, _ in opening} == {"alert.opened"}
    push("support_tickets_sync", "success", fetch_tickets="success")
    assert messages_after(alert, minutes=1) == [("alert.closed", channel) for _, channel in opening]


def open_alert_of(job):
    return Alert.objects.get(origins__job__name=job, closed_at=None)


def push(job, status, **tasks):
    now = timezone.now().isoformat()
    event = run_event(job, status, tasks=tasks, start_time=now, event_time=now)
    accept(RUNS, Job.objects.get(name=job).integration_id, json.dumps({"events": [event]}).encode())
    drain_once()
