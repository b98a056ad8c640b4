"""Places the Airflow reports that do not say which attempt of their run they belong to.

Such a report joins the attempt that was under way at its time. If none is known, it opens one under a
guessed name, and the first report that gives a fitting start takes that name, as do all after it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from math import inf
from uuid import UUID

from django.utils import timezone

from access.bulk import upsert
from access.ids import derived_id
from jobs.formats.airflow_callbacks import UNKNOWN_ATTEMPT
from jobs.models.job import Job
from jobs.models.run import Run
from jobs.models.source_state import GuessedAttempts
from jobs.records import RunReport
from jobs.statuses import ENDED

LONGEST_RUN = timedelta(days=30)


@dataclass
class _Guess:
    name: str
    after: float  # the end of the attempt before it
    first_task: float
    real_name: str | None = None


@dataclass
class _Span:
    start: float
    end: float = inf


def place_attempts(reports: Sequence[tuple[UUID, RunReport]]) -> None:
    """Sets `attempt` on the runs of Airflow integrations, each given with its integration's id."""
    if not reports:
        return
    keys = {named: derived_id(*named) for named in {_named(*pair) for pair in reports}}
    stored = GuessedAttempts.objects.filter(pk__in=list(keys.values())).values_list("pk", "guesses")
    guesses = defaultdict(list, {pk: [_Guess(**guess) for guess in listed] for pk, listed in stored})
    unplaced = [pair for pair in reports if pair[1].attempt == UNKNOWN_ATTEMPT]
    if not guesses and not unplaced:
        return
    spans, changed = _stored_spans(unplaced), {}
    for integration_id, report in reports:
        key = keys[_named(integration_id, report)]
        known = spans[Job.id_for(integration_id, report.job.source_id), report.source_id]
        place = _place_task if report.attempt == UNKNOWN_ATTEMPT else _place_dated
        if place(report, guesses[key], known):
            changed[key] = integration_id
    now = timezone.now()
    upsert(
        [
            GuessedAttempts(
                id=key, integration_id=owner, guesses=list(map(asdict, guesses[key])), changed_at=now
            )
            for key, owner in changed.items()
        ],
        ["guesses", "changed_at"],
    )


def _place_task(report: RunReport, guesses: list[_Guess], known: dict[str, _Span]) -> bool:
    """Returns whether the guesses changed."""
    at = _start_of(report)
    # An attempt that is only guessed may have started before the first task we heard of.
    starts = {name: span.start for name, span in known.items()}
    starts |= {guess.name: guess.after for guess in guesses if guess.real_name is None}
    latest = max((name for name in starts if starts[name] <= at), key=starts.__getitem__, default=None)
    end = known[latest].end if latest in known else inf
    if latest is not None and at <= end:
        report.attempt = latest
        return False
    report.attempt = f"guess {len(guesses) + 1}"
    guesses.append(_Guess(report.attempt, 0 if latest is None else end, at))
    return True


def _place_dated(report: RunReport, guesses: list[_Guess], known: dict[str, _Span]) -> bool:
    span = _Span(_start_of(report), report.at.timestamp() if report.status in ENDED else inf)
    taken = next((guess for guess in guesses if guess.real_name == report.attempt), None)
    fitting = taken or next(
        (
            guess
            for guess in guesses
            if guess.real_name is None and guess.after <= span.start <= guess.first_task <= span.end
        ),
        None,
    )
    if fitting:
        fitting.real_name, report.attempt = report.attempt, fitting.name
    before = known.get(report.attempt, span)
    known[report.attempt] = _Span(min(before.start, span.start), min(before.end, span.end))
    return bool(fitting and not taken)


def _stored_spans(unplaced: list[tuple[UUID, RunReport]]) -> dict[tuple[UUID, str], dict[str, _Span]]:
    spans: dict[tuple[UUID, str], dict[str, _Span]] = defaultdict(dict)
    if unplaced:
        runs = Run.objects.filter(
            job__in={Job.id_for(integration_id, report.job.source_id) for integration_id, report in unplaced},
            source_id__in={report.source_id for _, report in unplaced},
            started_at__gte=min(report.at for _, report in unplaced) - LONGEST_RUN,
        )
        for job, run, attempt, start, end in runs.values_list(
            "job", "source_id", "attempt", "started_at", "ended_at"
        ):
            spans[job, run][attempt] = _Span(start.timestamp(), end.timestamp() if end else inf)
    return spans


def _named(integration_id: UUID, report: RunReport) -> tuple[UUID, str, str]:
    return integration_id, report.job.source_id, report.source_id


def _start_of(report: RunReport) -> float:
    return (report.started_at or report.at).timestamp()
