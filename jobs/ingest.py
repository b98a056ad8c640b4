"""Stores a batch of events as jobs, runs and steps, and returns what each event changed.

A batch takes a fixed number of queries: it loads the rows, merges the events in memory, and saves the rows.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from uuid import UUID

from access.ids import derived_id
from common.db.bulk import fetch, fetch_by_id, make, upsert
from jobs import attempts, failures, merge, recovery, step_runs, task_tables
from jobs.checks import judge_checks
from jobs.code import record_code
from jobs.events import (
    UNMAPPED,
    ClearedEvent,
    JobEvent,
    ProblemEvent,
    RunEvent,
    SourceEvent,
    SuiteEvent,
    Transport,
)
from jobs.failures import DetectedFailure
from jobs.merge import Cap
from jobs.models import Integration, Job, JobTag, Run, Step, Task
from jobs.recovery import RecoveryEvidence, RunPosition, Success, TaskList
from jobs.statuses import ENDED, RUN_FAILED, SUCCEEDED

MAX_ATTEMPTS_COMPARED = 30


@dataclass(slots=True)
class Arrival:
    integration: Integration
    event: SourceEvent
    transport: Transport
    at: datetime
    payload: object = None  # the parsed body that the event came from


@dataclass(slots=True)
class JobChange:
    """What one event changed. An event that arrives twice has the same failures and successes both times."""

    arrival: Arrival
    job: Job
    tags: list[str]  # the job's tags at this event; a later event in the batch may change `job.tags`
    run: Run | None = None
    run_id: UUID | None = None  # for posted checks, this is the id that their run has or will have
    occurrence: str = ""  # the `source_id` of the run, or the `occurrence` of a `ProblemEvent`
    just_ended: bool = False
    turned_green: bool = False  # can also happen long after the end, when a failed run is repaired
    moved_steps: Sequence[Step] = ()  # the steps whose status changed
    failures: Sequence[DetectedFailure] = ()
    already_recovered: frozenset[str] = frozenset()  # subjects of `failures` that a stored success recovers
    successes: Sequence[Success] = ()
    task_list: TaskList | None = None
    evidence: RecoveryEvidence | None = None  # set if the job had unrecovered failures


def record(arrivals: list[Arrival]) -> list[JobChange]:
    """Call this inside the drain's transaction."""
    step_runs.assign_runs(
        [(own.integration.id, own.event) for own in arrivals if isinstance(own.event, RunEvent)]
    )
    arrivals = [own for own in arrivals if not (isinstance(own.event, RunEvent) and own.event.of_step)]
    named = (arrival for arrival in arrivals if arrival.integration.traits.names_attempts_by_start)
    attempts.assign_attempts(
        [(arrival.integration.id, arrival.event) for arrival in named if isinstance(arrival.event, RunEvent)]
    )
    recorder = _Recorder(arrivals)
    changes = [recorder.apply(*item) for item in recorder.items]
    recorder.update_recovery(changes)
    recorder.save()
    record_code(
        (change.run, step, change.arrival.at)
        for change in changes
        if change.run and isinstance(change.arrival.event, RunEvent)
        for step in change.arrival.event.steps
    )
    return changes


class _Recorder:
    """Holds the rows of one batch."""

    def __init__(self, arrivals: list[Arrival]) -> None:
        self.jobs: dict[UUID, Job] = {}
        self.retagged_jobs: dict[UUID, Job] = {}
        self.tasks: dict[UUID, Task] = {}
        self.steps: dict[UUID, dict[UUID, Step]] = defaultdict(dict)  # by run
        self.changed_steps: dict[UUID, Step] = {}
        self.caps = merge.TimeCaps((arrival.event, arrival.at) for arrival in arrivals)
        # Each arrival with its job, and with the id of its run's first attempt.
        self.items = [
            (arrival, job, _run_id(job, arrival.event))
            for arrival, job in zip(arrivals, self._load_jobs(arrivals), strict=True)
        ]
        self.last_events = {run_id: arrival.event for arrival, _, run_id in self.items if run_id}
        self.runs = fetch_by_id(Run, self.last_events)
        # Later attempts of those runs. One moves to `runs`, to be saved, when an event belongs to it.
        self.later_attempts: dict[UUID, Run] = {}
        if self.runs:
            known = [
                (run, arrival.event)
                for arrival, _, run_id in self.items
                if run_id and isinstance(arrival.event, RunEvent) and (run := self.runs.get(run_id))
            ]
            self._load_later_attempts(known)
            self._load_steps(known)

    # Loading

    def _load_jobs(self, arrivals: list[Arrival]) -> list[Job]:
        """Returns each arrival's job. The same id in a second group is a second job, such as dev and prod."""
        keys = [
            (arrival.integration.id, (event := _job_event(arrival.event)).source_id, event.group)
            for arrival in arrivals
        ]
        ids = {}
        for key in dict.fromkeys(keys):
            integration_id, source_id, group = key
            plain_id = Job.id_for(integration_id, source_id)
            ids[key] = plain_id, derived_id(plain_id, group) if group else None
        stored = fetch_by_id(Job, {pk for pair in ids.values() for pk in pair if pk})
        jobs, now = {}, arrivals[0].at if arrivals else None
        for key, (plain_id, grouped_id) in ids.items():
            integration_id, source_id, group = key
            first = stored.get(plain_id)
            pk = grouped_id if grouped_id and first and first.group not in ("", group) else plain_id
            if pk not in stored:
                stored[pk] = make(Job, id=pk, source_id=source_id, name=source_id[:500], changed_at=now)
            job = jobs[key] = self.jobs[pk] = stored[pk]
            job.integration_id, job.group = integration_id, job.group or group
        return [jobs[key] for key in keys]

    def _load_later_attempts(self, known: list[tuple[Run, RunEvent]]) -> None:
        """Loads the latest attempts under each reused id, and any older attempt that an event repeats."""
        ids = {
            Run.id_for(first.job_id, first.source_id, name)
            for first, event in known
            if first.reruns
            for name in [*first.reruns.splitlines(), *attempts.attempt_names(event)]
        }
        self.later_attempts = fetch_by_id(Run, ids - self.runs.keys())

    def _load_steps(self, known: list[tuple[Run, RunEvent]]) -> None:
        """Loads the steps that the events name, and those that the end of their run may affect."""
        pairs = known + [
            (run, event)
            for first, event in known
            if first.reruns
            for run in self._attempts_of(first)[1:]
            if attempts.may_belong_to(event, run)
        ]
        named = {
            Step.id_for(run.id, step.source_id, step.index) for run, event in pairs for step in event.steps
        }
        ended = {run.id for run, event in pairs if event.status in ENDED or run.has_ended}
        unended = "is_outcome AND started_at IS NOT NULL AND ended_at IS NULL"  # see `was_cut_short`
        affected = f"""run_id {{among}} AND (status NOT IN {tuple(SUCCEEDED)} OR "index" >= 0 OR {unended})"""
        for step in [*fetch(Step, ended, affected), *fetch(Step, named)]:
            self.steps[step.run_id][step.id] = step

    def _attempts_of(self, first: Run, *other_names: str) -> list[Run]:
        names = (*first.reruns.splitlines(), *other_names)
        ids = [Run.id_for(first.job_id, first.source_id, name) for name in names]
        return [first, *(run for pk in ids if (run := self.runs.get(pk) or self.later_attempts.get(pk)))]

    # Merging

    def apply(self, arrival: Arrival, job: Job, run_id: UUID | None) -> JobChange:
        event, old_tags, cap = arrival.event, job.tags, self.caps.at(arrival.at)
        job_event = _job_event(event)
        merge.merge_job(job, job_event, arrival.at)
        change = JobChange(arrival, job, job.tags)
        if job.tags != old_tags:
            self.retagged_jobs[job.id] = job
        if job_event.tasks:
            listed_at = RunPosition.at(cap(job_event.at or arrival.at))
            change.task_list = TaskList(frozenset(job_event.tasks), listed_at)
        if isinstance(event, RunEvent) and run_id:
            self._apply_run(change, event, run_id, cap)
        elif isinstance(event, ProblemEvent):
            at = cap(event.at)
            times = cap(event.since or at).timestamp(), at.timestamp()
            position = RunPosition(*times, target=event.target, run_place=event.place, subset=event.subset)
            failure = DetectedFailure(event.subject, str(event.condition), at, position, event.error)
            change.occurrence, change.failures = event.occurrence, [failure]
        elif isinstance(event, ClearedEvent):
            end = cap(event.at).timestamp()
            position = RunPosition(end, end, target=event.target, run_place=event.place, subset=event.subset)
            change.successes = [(event.subject, position)]
        elif isinstance(event, SuiteEvent):
            change.occurrence, change.run_id = event.run_source_id, self._run_id_of_suite(job, event)
            change.failures, change.successes = judge_checks(event.checks, None, arrival.at, cap)
        return change

    def _apply_run(self, change: JobChange, event: RunEvent, run_id: UUID, cap: Cap) -> None:
        arrival, job, traits = change.arrival, change.job, change.arrival.integration.traits
        run = self._find_run(arrival, event, job, run_id, cap)
        old_status = run.status
        merge.merge_run(run, event, cap)
        merge.merge_last_run(job, run)
        run.heard_at, job.changed_at = arrival.at, job.changed_at or arrival.at
        change.run, change.run_id, change.occurrence = run, run.id, run.source_id
        change.just_ended = run.status in ENDED and old_status not in ENDED
        change.turned_green = run.status in SUCCEEDED and old_status not in SUCCEEDED
        named = self._merge_steps(change, run, event, old_status in SUCCEEDED, cap) if event.steps else []

        # A run may have thousands of steps. All are examined only at its end, and once a batch after that.
        is_whole = event.status in ENDED or (run.status in ENDED and event is self.last_events[run_id])
        steps = list(self.steps.get(run.id, {}).values()) if is_whole and self.steps else named
        affected = steps
        if is_whole and run.status == old_status:
            affected = [step for step in steps if step.id in self.changed_steps]

        failing, detected = failures.failing_steps(run, steps, traits), []
        if affected:
            by_task = failures.failing_steps(run, merge.overtaken_steps(event, named, cap), traits) | failing
            tasks = sorted({step.source_id for step in affected} & by_task.keys())
            detected = [failures.task_failure(run, by_task[task], traits) for task in tasks]
        if is_whole and (failure := failures.run_failure(_as_failed(run, event, job, cap), failing, traits)):
            detected.append(failure)
        if event.will_retry:
            detected = []
        # A task's end may arrive after its run's. Only then does the whole run count as a success.
        is_late_end = run.status in SUCCEEDED and any(
            step.is_outcome or step.index != UNMAPPED for step in affected
        )
        judged = steps if is_late_end else affected
        if not is_whole:  # A mapped task is judged whole, at the last event of its run in the batch.
            judged = [step for step in judged if step.index == UNMAPPED]
        successes = failures.successes(run, judged, failing, traits)
        if event.stream_is_up and run.status not in RUN_FAILED:
            successes.append(("", failures.position_of(run, cap(event.at))))
        if event.checks:
            failed, passed = judge_checks(event.checks, run, arrival.at, cap)
            # Checks come first, because they may explain the failure of their task or run.
            detected, successes = failed + detected, successes + passed
        change.failures, change.successes = detected, successes
        if event.defined_tasks:
            listed_at = failures.position_of(run, cap(event.at))
            change.task_list = TaskList(frozenset(event.defined_tasks), listed_at, run.status in SUCCEEDED)

    def _find_run(self, arrival: Arrival, event: RunEvent, job: Job, run_id: UUID, cap: Cap) -> Run:
        """Returns the attempt that the event belongs to, which may be new."""
        first = self.runs.get(run_id)
        if first is None:
            run = self.runs[run_id] = merge.new_run(run_id, job, event, cap)
            return run
        if event.has_unique_id or (event.attempt and arrival.integration.traits.names_attempts_by_start):
            return first
        names = attempts.attempt_names(event)
        known = self._attempts_of(first, *names) if first.reruns else [first]
        succeeded_at = job.last_ended_at if job.last_status in SUCCEEDED else None
        attempt = attempts.find_attempt(event, known, succeeded_at)
        if attempt is None:
            taken = {run.attempt for run in known}
            name = next((name for name in names if name not in taken), names[-1])
            pk = Run.id_for(job.id, event.source_id, name)
            attempt = self.runs.get(pk) or self.later_attempts.get(pk) or merge.new_run(pk, job, event, cap)
            attempt.attempt = name
            first.reruns = "\n".join([*first.reruns.splitlines(), name][-MAX_ATTEMPTS_COMPARED:])
        first.heard_at = arrival.at
        return self.runs.setdefault(attempt.id, attempt)

    def _run_id_of_suite(self, job: Job, event: SuiteEvent) -> UUID:
        """The latest attempt with that source id. With none, the id that the first attempt will get."""
        key = (job.id, event.run_source_id)
        in_batch = [run for run in self.runs.values() if run.source_id == key[1] and run.job_id == job.id]
        latest = max([*self._runs_of_suites[key], *in_batch], key=lambda run: run.started_at, default=None)
        return latest.id if latest else Run.id_for(*key)

    @cached_property
    def _runs_of_suites(self) -> dict[tuple[UUID, str], list[Run]]:
        suites = [(job, a.event.run_source_id) for a, job, _ in self.items if isinstance(a.event, SuiteEvent)]
        jobs, source_ids = zip(*suites, strict=True)
        found = defaultdict(list)
        rows = Run.objects.filter(job__in={job.id for job in jobs}, source_id__in=set(source_ids))
        for run in rows.only("job", "source_id", "started_at"):
            found[run.job_id, run.source_id].append(run)
        return found

    def _merge_steps(
        self, change: JobChange, run: Run, event: RunEvent, run_had_succeeded: bool, cap: Cap
    ) -> list[Step]:
        """Returns the steps that the event names."""
        steps = self.steps[run.id]
        before: dict[UUID, tuple[Step, str]] = {}
        for step_event in event.steps:
            task, index, kind = step_event.source_id, step_event.index, step_event.kind
            pk = Step.id_for(run.id, task, index)
            if (step := steps.get(pk)) is None:
                step = steps[pk] = make(Step, id=pk, run_id=run.id, source_id=task, index=index, kind=kind)
            self.changed_steps[pk] = step
            before.setdefault(pk, (step, step.status))
            merge.merge_step(step, step_event, run_had_succeeded, cap)
        change.moved_steps = [step for step, old_status in before.values() if step.status != old_status]
        return [step for step, _ in before.values()]

    # Recovery and saving

    def update_recovery(self, changes: list[JobChange]) -> None:
        """Updates each job's stored successes and unrecovered failures. Call it after every `apply`."""
        tasks = self._load_tasks(changes)
        for change in changes:
            job, in_run = change.job, change.run is not None
            if tasks or change.failures:
                task_tables.update(change.arrival.event, change.run, change.failures, tasks)
            if change.successes:
                _set_task_cover(change)
                _drop_success_of_other_tasks(change)
            for subject, success in change.successes:
                row = tasks[job.id, subject] if subject else job
                row.successes = recovery.with_success(row.successes, recovery.earliest_possible(success))
            for failure in change.failures:
                row = tasks[job.id, failure.subject] if failure.subject else job
                if row.successes:
                    failure.last_success = recovery.last_success_before(failure.position, row.successes)
                facts = failure.position, failure.subject, failure.condition, in_run
                if recovery.is_recovered(*facts, row.successes, job.successes):
                    change.already_recovered |= {failure.subject}
                else:
                    recovery.add_unrecovered(job.unrecovered, *facts)
            if job.unrecovered:
                successes = _successes_as_proof(change)
                change.evidence = recovery.remove_recovered(job.unrecovered, successes, change.task_list)

    def _load_tasks(self, changes: list[JobChange]) -> dict[tuple[UUID, str], Task]:
        """By job and subject, the tasks that failed or succeeded."""
        keys = [
            (change.job.id, subject)
            for change in changes
            for failure in change.failures
            for subject in (failure.subject, *failure.failed_tasks)
        ]
        keys += [(change.job.id, subject) for change in changes for subject, _ in change.successes]
        ids = {(job, subject): Task.id_for(job, subject) for job, subject in dict.fromkeys(keys) if subject}
        stored = fetch_by_id(Task, ids.values())
        for (job_id, subject), pk in ids.items():
            self.tasks[pk] = stored.get(pk) or make(Task, id=pk, job_id=job_id, source_id=subject)
        return {key: self.tasks[pk] for key, pk in ids.items()}

    def save(self) -> None:
        for rows in (self.jobs, self.runs, self.changed_steps, self.tasks):
            if rows:
                fields = next(iter(rows.values()))._meta.concrete_fields
                updated = [field.name for field in fields if not (field.primary_key or field.is_relation)]
                upsert(rows.values(), updated)
        if jobs := self.retagged_jobs:
            JobTag.objects.filter(job__in=list(jobs)).delete()
            upsert([make(JobTag, job_id=pk, tag=tag.casefold()) for pk in jobs for tag in jobs[pk].tags])


def _as_failed(run: Run, event: RunEvent, job: Job, cap: Cap) -> Run:
    """The run or, if a later status overrides the failure in this event, an unsaved run with that failure.

    The failure did happen, so it is detected in whichever order the events arrive.
    """
    if event.status not in RUN_FAILED or run.status in RUN_FAILED:
        return run
    failed = merge.new_run(run.id, job, event, cap)
    merge.merge_run(failed, replace(event, started_at=run.started_at), cap)
    return failed


def _set_task_cover(change: JobChange) -> None:
    """Decides whether a run's success counts for all tasks. The run's other events may have listed some."""
    event, run = change.arrival.event, change.run
    if not (run and run.status in SUCCEEDED and isinstance(event, RunEvent)):
        return
    subject, success = change.successes[0]
    if run.has_steps:
        change.job.successes = recovery.without_task_cover(change.job.successes, success.started)
    elif event.covers_all_tasks and run.has_steps is not None and not subject:
        change.successes = [(subject, success._replace(covers_all_tasks=True)), *change.successes[1:]]


def _drop_success_of_other_tasks(change: JobChange) -> None:
    """A run that picked other tasks than the failing ones does not show that the job works again."""
    event = change.arrival.event
    is_selection = isinstance(event, RunEvent) and event.is_selection
    if is_selection and recovery.mends_no_failing_task(change.job.unrecovered, change.successes):
        change.successes = [(subject, position) for subject, position in change.successes if subject]


def _successes_as_proof(change: JobChange) -> Sequence[Success]:
    """A success that was dated in the future does not become newer by arriving again."""
    if change.just_ended or change.turned_green or change.moved_steps:
        return change.successes
    return [(subject, recovery.earliest_possible(success)) for subject, success in change.successes]


def _job_event(event: SourceEvent) -> JobEvent:
    return event if isinstance(event, JobEvent) else event.job


def _run_id(job: Job, event: SourceEvent) -> UUID | None:
    return Run.id_for(job.id, event.source_id, event.attempt) if isinstance(event, RunEvent) else None
