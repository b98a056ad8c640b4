"""Finds the failures and the successes in a stored run and its steps."""

from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime

from jobs.conditions import CHECK_CONDITIONS
from jobs.events import UNMAPPED
from jobs.models import Run, Step
from jobs.owners import owners_of_step
from jobs.recovery import RunPosition, Success
from jobs.sources.base import Traits
from jobs.statuses import ENDED, RUN_FAILED, STEP_FAILED, SUCCEEDED
from tocsin.shared.text import MAX_ERROR_LENGTH, shorten

MAX_NAMED_TASKS = 20
_RAN_TO_END = SUCCEEDED | RUN_FAILED

# The failing steps of a run, by task. A mapped task has a step for each index, and is one failure.
FailingSteps = dict[str, list[Step]]


@dataclass(slots=True)
class DetectedFailure:
    """A subject that met a condition. `alerts` stores it as a `Failure`, unless it has done so before."""

    subject: str  # empty for the run's own failure
    condition: str
    at: datetime
    position: RunPosition
    error: str = ""
    name: str = ""
    url: str = ""
    table: str = ""
    reads: list[str] = field(default_factory=list)
    failed_tasks: list[str] = field(default_factory=list)
    task_owners: dict[str, list[str]] | None = None  # by task, for the failed tasks that name owners
    last_success: tuple[float, float] | None = None  # see `Failure.last_success`
    # The rest describe the try that failed. They are not set for a mapped task.
    try_number: int = 0
    try_started_at: datetime | None = None
    is_last_try: bool = False  # according to the try's own event
    reruns: int = 0
    execution: str = ""  # of a check, which one run can execute several times


def step_condition(step: Step, run: Run, traits: Traits) -> str | None:
    """The condition that the step meets, if any."""
    if step.status == "warn" and traits.warning_condition:
        return traits.warning_condition.value
    if step.status in STEP_FAILED and (step.is_last_try or run.status in _RAN_TO_END):
        return traits.condition_of_step(step.kind).value
    return None


def failing_steps(run: Run, steps: Collection[Step], traits: Traits) -> FailingSteps:
    failing: FailingSteps = {}
    for step in steps:
        if step_condition(step, run, traits):
            failing.setdefault(step.source_id, []).append(step)
    return failing


def task_failure(run: Run, steps: list[Step], traits: Traits) -> DetectedFailure:
    """`steps` are the failing steps of one task."""
    first = min(steps, key=lambda step: (step.reported_at is None, step.index))
    at = first.happened_at or run.ended_at or run.started_at
    failure = DetectedFailure(
        subject=first.source_id,
        condition=step_condition(first, run, traits) or "",
        at=at,
        position=position_of(run, at, first),
        error=_joined_errors(steps),
        name=first.name,
        url=first.url or run.url,
        table=first.table,
        reads=first.reads,
        task_owners=_owners_by_task([first]),
    )
    if first.index == UNMAPPED:
        failure.try_number, failure.try_started_at = first.try_number, first.started_at
        failure.reruns, failure.is_last_try = first.reruns, first.is_last_try and not first.is_outcome
    return failure


def run_failure(run: Run, failing: FailingSteps, traits: Traits) -> DetectedFailure | None:
    if run.status not in RUN_FAILED:
        return None
    at, condition = run.ended_at or run.started_at, traits.run_condition.value
    failure = DetectedFailure("", condition, at, position_of(run, at), run.error, url=run.url)
    if run.variables and not run.work:
        # Any later run recovers a failure such as a parse error, which other variables may have fixed.
        failure.position = failure.position._replace(variables="")
    # Steps that only warned are left out.
    if tasks := [task for task in sorted(failing) if failing[task][0].status in STEP_FAILED]:
        if traits.steps_explain_failed_runs:
            return failure if run.broke_itself else None
        failure.failed_tasks, failure.error = tasks, _run_error(run, tasks, failing)
        failure.task_owners = _owners_by_task([failing[task][0] for task in tasks])
    return failure


def successes(run: Run, steps: Collection[Step], failing: FailingSteps, traits: Traits) -> list[Success]:
    """Each subject that succeeded, with its position. The run itself comes first."""
    found = []
    cut_short = {step.source_id for step in steps if was_cut_short(step)}
    is_green = run.status in SUCCEEDED and not cut_short
    # If only a step failed, the run has shown that the job itself works again.
    only_steps_failed = failing and run.status in RUN_FAILED and not run.broke_itself
    if is_green or (only_steps_failed and traits.steps_explain_failed_runs):
        found.append(("", position_of(run, run.ended_at or run.started_at)))
    # An index with no end holds back only its own task, because it may just have skipped itself.
    unproven = cut_short | {
        own.source_id for own in steps if own.index != UNMAPPED and own.status not in ENDED
    }
    for step in steps:
        if step.source_id in failing or step.source_id in unproven:
            continue
        if step.index == UNMAPPED and step.status in SUCCEEDED and (at := step.happened_at):
            found.append((step.source_id, position_of(run, at, step)))
        elif run.status in _RAN_TO_END and (
            step.status in SUCCEEDED or (is_green and _was_skipped_on_purpose(step, traits))
        ):
            # Dated at the run's start, so that it cannot recover an index of this run that arrives late.
            found.append((step.source_id, position_of(run, run.started_at, step)))
    return found


def was_cut_short(step: Step) -> bool:
    """Whether the run's closing event counts the task as done, although its last try failed or has not ended.

    That is what Airflow reports when a person marks a running run as a success.
    """
    is_done = step.is_outcome and step.status in ("success", "reused", "skipped")
    # Some versions send no end for a task that skips itself.
    has_not_ended = step.started_at and not step.ended_at and step.status != "skipped"
    return is_done and bool(has_not_ended or (step.error and step.status == "skipped"))


def position_of(run: Run, at: datetime, step: Step | None = None) -> RunPosition:
    stated, capped = (step.reported_at, step.capped_at) if step else (run.source_ended_at, run.ended_at)
    return RunPosition(
        run.started_at.timestamp(),
        at.timestamp(),
        # No regular run could recover a failure whose logical date lies in the future.
        min(run.interval, run.started_at).timestamp() if run.interval else None,
        run.target,
        run.trigger == "backfill",
        run.place,
        step.place if step else "",
        run.subset,
        step.span if step else None,
        (stated - capped).total_seconds() if stated and capped else 0,
        "" if step else run.work,
        variables=run.variables,
    )


def has_timed_out(run: Run) -> bool:
    """A timeout is a failure of its own, even if tasks had failed before it."""
    return run.status == "timed_out" or "timed out" in run.error.replace("_", " ").lower()


def _owners_by_task(steps: list[Step]) -> dict[str, list[str]]:
    return {step.source_id: names for step in steps if (names := owners_of_step(step))}


def _was_skipped_on_purpose(step: Step, traits: Traits) -> bool:
    return (
        traits.skipping_recovers
        and step.status in ("skipped", "removed")
        and traits.condition_of_step(step.kind).value not in CHECK_CONDITIONS
    )


def _run_error(run: Run, tasks: list[str], failing: FailingSteps) -> str:
    """The run's own error, followed by those of its failed tasks."""
    named = tasks[:MAX_NAMED_TASKS]
    lines = [f"{task}: {shorten(_joined_errors(failing[task]), 1000) or 'failed'}" for task in named]
    if len(tasks) > MAX_NAMED_TASKS:
        lines.append(f"… and {len(tasks) - MAX_NAMED_TASKS} more tasks")
    if run.error and not any(run.error in line for line in lines):
        lines.insert(0, run.error)
    return shorten("\n".join(lines), MAX_ERROR_LENGTH)


def _joined_errors(steps: list[Step]) -> str:
    lines = [
        step.error if step.index == UNMAPPED else f"[{step.index}] {step.error}"
        for step in sorted(steps, key=lambda step: step.index)
        if step.error
    ]
    return shorten("\n".join(lines), MAX_ERROR_LENGTH)
