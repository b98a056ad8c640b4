from datetime import timedelta

from django.utils import timezone

from tests.support.driver import run_event


def recent_run(job, status="failed", *, at=None, **fields):
    """A pushed run of half a minute that ended just now, and so lies inside a report's window."""
    end = at or timezone.now()
    times = {"start_time": end - timedelta(seconds=30), "end_time": end, "event_time": end}
    return {**run_event(job, status, **fields), **{name: time.isoformat() for name, time in times.items()}}
