"""Finds the run that started a run, from the name in `Run.parent`."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from django.db.models import OuterRef, QuerySet, Subquery

from common.chunks import in_chunks
from jobs.events import UNMAPPED
from jobs.models import Job, Run, Step
from jobs.models.run import IdStart
from jobs.statuses import ENDED, STEP_FAILED

# The client commands name a parent `airflow:DAG/RUN` or `airflow:DAG/RUN/TASK` when Airflow started them.
AIRFLOW_PREFIX = "airflow:"


class Parent(NamedTuple):
    job_id: UUID
    run_source_id: str
    task: str = ""  # empty when only the run is known


class RetriedTask(NamedTuple):
    """The task that started a run, if it had a try left when the run failed."""

    name: str  # as `names_of_ended` writes it
    has_ended: bool  # it has since succeeded, or failed for good


def parents_of(run_ids: Collection[UUID], among: Collection[UUID] | None = None) -> dict[UUID, Parent]:
    """By run id, the parents that are runs of the jobs `among`. An ambiguous name gives no parent."""
    children = Run.objects.filter(pk__in=run_ids).exclude(parent="")
    named = list(children.values_list("pk", "parent", "job", "job__integration"))
    if not named:
        return {}
    jobs = Job.objects.all() if among is None else Job.objects.filter(pk__in=among)
    candidates, found = _candidates({name for _, name, _, _ in named}, jobs), {}
    for pk, name, own_job, own_integration in named:
        others = [parent for parent in candidates[name] if parent.job_id != own_job]
        preferred = [parent for parent in others if candidates[name][parent] == own_integration] or others
        runs = {parent._replace(task="") for parent in preferred}
        if len(runs) == 1:
            tasks = [parent for parent in preferred if parent.task]
            found[pk] = tasks[0] if len(tasks) == 1 else runs.pop()
    return found


def last_try_starts(parents: Iterable[Parent]) -> dict[tuple[UUID | None, str], float]:
    """By run id and task: when the last try began, for the tasks that failed after a retry."""
    found: dict[tuple[UUID | None, str], float] = {}
    for chunk in in_chunks({parent for parent in parents if parent.task}):
        runs = Run.objects.alias(start=IdStart("source_id")).filter(
            job__in={parent.job_id for parent in chunk},
            start__in={parent.run_source_id[:200] for parent in chunk},
        )
        steps = Step.objects.filter(
            run__in=runs,
            source_id__in={parent.task for parent in chunk},
            index=UNMAPPED,
            status__in=STEP_FAILED,
            try_number__gt=1,
        )
        for run_id, task, start in steps.values_list("run", "source_id", "started_at"):
            if start:
                found[run_id, task] = start.timestamp()
    return found


def usual_starters(job_ids: Collection[UUID]) -> dict[UUID, UUID]:
    """By job id: the job that started its latest run."""
    latest = Run.objects.filter(job=OuterRef("pk")).order_by("-started_at").values("pk")[:1]
    rows = Job.objects.filter(pk__in=job_ids).annotate(run=Subquery(latest)).values_list("run", "pk")
    job_of_run = dict(rows) if job_ids else {}
    return {job_of_run[run_id]: parent.job_id for run_id, parent in parents_of(job_of_run).items()}


def find_retried_tasks(runs: Collection[Run]) -> dict[UUID, RetriedTask]:
    """By run id. A run's own word counts first, and then that of the task's events."""
    runs = [run for run in runs if run.parent_will_retry is not False]
    if not runs:
        return {}
    parents = parents_of([run.pk for run in runs])
    latest, steps = _load_attempts(parents.values())
    found = {}
    for run in runs:
        parent = parents.get(run.pk)
        if not (parent and (attempt := latest.get(parent[:2]))):
            if run.parent_will_retry:
                found[run.pk] = RetriedTask(run.parent, False)
            continue
        tries = steps[attempt.pk, parent.task]
        if run.parent_will_retry or any(_has_later_try(step, run) for step in tries):
            # What ended before the run began is from before someone cleared the task.
            ends = [
                attempt.ended_at if attempt.has_ended else None,
                *(s.happened_at for s in tries if _is_final(s)),
            ]
            has_ended = any(end and end >= run.started_at for end in ends)
            found[run.pk] = RetriedTask(_name_of(attempt.job, attempt, parent.task), has_ended)
    return found


def last_heard_of_ended(task_names: set[str]) -> dict[str, datetime]:
    """For each of the tasks that has ended: when the last event of its run arrived."""
    named: dict[str, Parent] = {}
    for names in in_chunks(task_names):
        candidates = _candidates(set(names), Job.objects.all())
        named |= {name: max(parents, key=lambda own: own.task) for name, parents in candidates.items()}
    found = {}
    for chunk in in_chunks(list(named.items())):
        latest, steps = _load_attempts([parent for _, parent in chunk])
        for name, parent in chunk:
            run = latest.get(parent[:2])
            if run and run.heard_at and (run.has_ended or any(map(_is_final, steps[run.pk, parent.task]))):
                found[name] = run.heard_at
    return found


def names_of_ended(job: Job, run: Run, run_has_ended: bool, steps: Iterable[Step]) -> Iterator[str]:
    """The names of the run, if it has ended, and of the steps that have had their last try."""
    if run_has_ended:
        yield from (run.source_id, _name_of(job, run))
    for step in filter(_is_final, steps):
        yield from filter(None, (step.external_id, _name_of(job, run, step.source_id)))


def is_among(task_name: str, names: Collection[str]) -> bool:
    """Whether the names have the task, or its run."""
    return task_name in names or task_name.rpartition("/")[0] in names


def related_jobs(run_ids: Collection[UUID], among: QuerySet[Job]) -> set[UUID]:
    """The jobs with a run that may have started one of these, or been started by one."""
    runs = list(Run.objects.filter(pk__in=run_ids).values_list("pk", "parent", "source_id", "job__source_id"))
    candidates = _candidates({parent for _, parent, _, _ in runs if parent}, among)
    prefixes = {pk: f"{AIRFLOW_PREFIX}{dag}/{run}" for pk, _, run, dag in runs}
    names = {*prefixes.values(), *(run for _, _, run, _ in runs)}
    steps = Step.objects.filter(run__in=run_ids, status__in=STEP_FAILED)
    for run, task, external_id in steps.values_list("run", "source_id", "external_id"):
        names.update((f"{prefixes[run]}/{task}", external_id))
    children = Run.objects.exclude(parent="").alias(start=IdStart("parent"))
    children = children.filter(start__in={name[:200] for name in names if name}, job__in=among)
    parent_jobs = {parent.job_id for parents in candidates.values() for parent in parents}
    return parent_jobs.union(children.values_list("job", flat=True))


def _load_attempts(
    parents: Collection[Parent],
) -> tuple[dict[tuple[UUID, str], Run], dict[tuple[UUID, str], list[Step]]]:
    """The latest attempt of each run, by job and source id, and its steps, by run id and task."""
    attempts = Run.objects.alias(start=IdStart("source_id")).filter(
        job__in={parent.job_id for parent in parents},
        start__in={parent.run_source_id[:200] for parent in parents},
    )
    latest: dict[tuple[UUID, str], Run] = {
        (own.job_id, own.source_id): own for own in attempts.select_related("job").order_by("started_at")
    }
    steps = defaultdict(list)
    for step in Step.objects.filter(
        run__in=latest.values(), source_id__in={parent.task for parent in parents}
    ):
        steps[step.run_id, step.source_id].append(step)
    return latest, steps


def _name_of(job: Job, run: Run, task: str = "") -> str:
    """Unlike the id of one try, this name stays the same when the task is tried again."""
    return AIRFLOW_PREFIX + "/".join(filter(None, (job.source_id, run.source_id, task)))


def _has_later_try(step: Step, child: Run) -> bool:
    has_begun_again = (
        step.try_number > 1 and step.started_at and child.ended_at and step.started_at > child.ended_at
    )
    return bool(step.has_try_left or step.status == "up_for_retry" or has_begun_again)


def _is_final(step: Step) -> bool:
    """One index of a mapped task that succeeds says nothing about the others."""
    if step.status in STEP_FAILED:
        return step.is_last_try
    return step.status in ENDED and step.index == UNMAPPED


def _candidates(names: set[str], among: QuerySet[Job]) -> dict[str, dict[Parent, UUID]]:
    """For each name, the runs and tasks that it may mean, each with its integration's id."""
    by_run_id = defaultdict(list)
    for name in names:
        for dag, run, task in _interpretations(name):
            by_run_id[run].append((name, dag, task))
    candidates: dict[str, dict[Parent, UUID]] = defaultdict(dict)
    starts = {run[:200] for run in by_run_id}
    runs = Run.objects.alias(start=IdStart("source_id")).filter(job__in=among, start__in=starts)
    columns: tuple[str, ...] = ("job", "source_id", "job__source_id", "job__integration")
    for job, run, own_dag, integration in runs.values_list(*columns):
        for name, dag, task in by_run_id.get(run, ()):
            if dag in (None, own_dag):
                candidates[name][Parent(job, run, task)] = integration
    steps = Step.objects.filter(external_id__in=names, run__job__in=among).exclude(external_id="")
    columns = ("external_id", "run__job", "run__source_id", "source_id", "run__job__integration")
    for name, job, run, task, integration in steps.values_list(*columns):
        candidates[name][Parent(job, run, task)] = integration
    return candidates


def _interpretations(name: str) -> Iterator[tuple[str | None, str, str]]:
    """Each DAG, run and task that a name may mean. There are several, as a run's id may contain a slash."""
    yield None, name, ""
    if name.startswith(AIRFLOW_PREFIX):
        dag, _, rest = name.removeprefix(AIRFLOW_PREFIX).partition("/")
        yield dag, rest, ""
        run, _, task = rest.rpartition("/")
        if run:
            yield dag, run, task
