"""Airflow 2 and 3, through the REST API. The replies of both versions fit the same classes."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from typing import Annotated, Any, Literal, Self, TypeVar
from urllib.parse import parse_qsl, urlencode, urlsplit

import pydantic
from pydantic import AliasChoices, AliasPath, Field, SecretStr

from common.formatting import format_count
from jobs.conditions import Condition
from jobs.events import UNMAPPED, ClearedEvent, JobEvent, ProblemEvent, RunEvent, SourceEvent, StepEvent
from jobs.formats.airflow import attempt_of, interval_of, state_in_attempt, subset_of
from jobs.formats.base import Count, Id, Shape, Time, Tolerant, subset_if_missing
from jobs.schedules import AIRFLOW_DIALECT
from jobs.sources.base import FetchTarget, NotReady, RerunRefused, RerunStarted, Source, Traits, Window
from jobs.sources.schedules import airflow_schedule
from jobs.statuses import parse_status
from jobs.vendors.api import CredentialsRefused, ListReply, NotFound, VendorApi, VendorError, segment
from jobs.vendors.connection import BaseUrl, Connection, basic_header, fetch_token, fixed_token
from jobs.vendors.privileges import Privilege, Probe, first_of
from tocsin.shared.masking import mask_secrets

T = TypeVar("T")
State = Annotated[str, pydantic.AfterValidator(parse_status)]
Version = Annotated[Literal["3", "2"], pydantic.BeforeValidator(str)]  # JSON may give it as a number

# If one of these is unusable, we cannot tell which run came last, or which data it worked on.
RUN_DATES = ("logical_date", "data_interval_start", "start_date", "end_date", "run_type")
MAX_LOGS_PER_RUN = 20
LOG_SECONDS = 10
MAX_ERROR_LINES = 20
# Callbacks and listeners log exceptions of their own, before and after this one.
_TASK_FAILED = "Task failed with exception"
_TRACEBACK = "Traceback (most recent call last):"
_NEXT_RECORD = re.compile(r"^\[\d{4}-", re.MULTILINE)

DAGS = Privilege("“can read” on DAGs", "Tocsin cannot list them")
RUNS = Privilege("“can read” on DAG Runs", "Tocsin sees no runs")
TASKS = Privilege("“can read” on Task Instances", "Tocsin cannot tell which task failed")
LOGS = Privilege("“can read” on Task Logs", "a collected failure has no error text", is_optional=True)
IMPORT_ERRORS = Privilege("“can read” on ImportError", "a broken DAG file alerts nobody", is_optional=True)
CLEAR = Privilege("the right to clear tasks, which the User role has", "Re-run is refused", is_optional=True)


class Page(ListReply[T]):
    items: list[T] = Field(
        validation_alias=AliasChoices("dags", "dag_runs", "task_instances", "import_errors")
    )
    total: int = Field(alias="total_entries")


class Tag(Shape):
    name: str


class Dag(Tolerant):
    dag_id: Id
    description: str | None = None
    is_paused: bool | None = None
    is_active: bool | None = True
    is_stale: bool | None = False
    has_import_errors: bool | None = False
    fileloc: str | None = None
    relative_fileloc: str | None = None
    bundle_name: str | None = None
    owners: list[str] = []
    tags: list[Tag] | None = None
    timetable_summary: str | None = None
    schedule_interval: dict[str, Any] | None = None  # in Airflow 2

    @property
    def schedule(self) -> dict[str, Any] | None:
        if self.model_fields_set.isdisjoint({"timetable_summary", "schedule_interval"}):
            return None
        return airflow_schedule(self.timetable_summary or str((self.schedule_interval or {}).get("value")))


class DagRun(Tolerant):
    dag_id: Id
    dag_run_id: Id
    state: State
    run_type: str = ""
    logical_date: Time | None = None
    data_interval_start: Time | None = None
    start_date: Time | None = None
    end_date: Time | None = None

    @property
    def has_ended(self) -> bool:
        return self.state in ("success", "failed")


class TaskInstance(Tolerant):
    dag_id: Id
    dag_run_id: Id
    task_id: Id
    state: State | None = None
    state_reason: str | None = None
    map_index: Count = UNMAPPED
    try_number: Count = 1
    start_date: Time | None = None
    end_date: Time | None = None
    # From Airflow 3.4, whose loops run one task several times.
    round: int = Field(default=0, validation_alias=AliasPath("loop_iteration", "iteration"))
    region_id: str | None = None
    region_index: Count = UNMAPPED

    @property
    def index(self) -> int:
        return self.region_index if self.round and self.map_index == UNMAPPED else self.map_index

    @property
    def region(self) -> dict[str, Any]:
        """The parameters that Airflow requires in a request about a task in a loop."""
        return {"region_id": self.region_id, "region_index": self.region_index} if self.round else {}


class BrokenFile(Tolerant):
    filename: str
    bundle_name: str | None = None
    stack_trace: str = ""


class Raised(Shape):
    exc_type: str = ""
    exc_value: str = ""


class LogLine(Shape):
    event: Any = ""
    level: str = ""
    error_detail: list[Raised] | None = None


class Log(Tolerant):
    content: list[LogLine | str]


class Cleared(Shape):
    task_instances: list[Any]


class Component(Shape):
    status: str | None = None


class Health(Shape):
    metadatabase: Component
    scheduler: Component
    dag_processor: Component | None = None


class AirflowConnection(Connection):
    url: BaseUrl = Field(
        title="Address", description="Airflow's web interface, such as https://airflow.example.com"
    )
    version: Version = Field(default="3", title="Airflow version")
    username: str = Field(default="", title="User name", description="A user with the Viewer role is enough.")
    password: SecretStr | None = None
    token: SecretStr | None = Field(
        default=None, description="Instead of a user: a bearer token issued by your Airflow host."
    )

    @pydantic.model_validator(mode="after")
    def can_sign_in(self) -> Self:
        return self.needs_one_of(("username", "password"), ("token",))


def _failed_try_target(run: RunEvent, step: StepEvent) -> FetchTarget:
    """OpenLineage does not say whether Airflow will retry a failed try, so `Airflow.fetch` asks the API."""
    return {
        "dag": run.job.source_id,
        "run": run.source_id,
        "task": step.source_id,
        "index": str(step.index),
        "url": step.url,
        "try": str(step.try_number),
        "has_error": "yes" if step.error else "",
    }


class Airflow(Source[AirflowConnection]):
    name = "airflow"
    traits = Traits(
        problem_conditions=(Condition.IMPORT_ERROR,),
        names_attempts_by_start=True,
        last_try_target=_failed_try_target,
        cron_dialect=AIRFLOW_DIALECT,
        has_task_refs=True,
        family="airflow",
        rerun_effect="Airflow clears the run's failed tasks and those that they held up, and runs them.",
        rerun_needs="The account needs Airflow's User role. The Viewer role is not enough.",
        pushes_runs=True,
        summary="OpenLineage, the REST API, or both",
        connection_advice="Leave it empty to start with OpenLineage alone.",
    )
    connection = AirflowConnection
    listing_privilege = DAGS
    hides_jobs = True
    can_read_logs = True

    @property
    def is_3(self) -> bool:
        return self.settings.version == "3"

    def connect(self) -> VendorApi:
        url, user, password = self.settings.url, self.settings.username, self.settings.password
        base_url = f"{url}/api/{'v2' if self.is_3 else 'v1'}"
        if not (user and password):
            assert self.settings.token
            return VendorApi(base_url, fixed_token(self.settings.token))
        if self.is_3:
            account = {"username": user, "password": password.get_secret_value()}
            return VendorApi(base_url, lambda: fetch_token(f"{url}/auth/token", json=account))
        return VendorApi(base_url, lambda: basic_header(user, password))

    @cached_property
    def dags(self) -> list[Dag]:
        # Airflow marks a DAG as stale when its file cannot be imported. Such a DAG still exists.
        stale_too = {"exclude_stale" if self.is_3 else "only_active": False}
        found = self.api.list_by_offset("/dags", Page[Dag], order_by="dag_id", **stale_too)
        return [dag for dag in found if dag.has_import_errors or (dag.is_active and not dag.is_stale)]

    def jobs(self) -> Iterator[JobEvent]:
        for dag in self.dags:
            yield JobEvent(
                dag.dag_id,
                **dag.tag_fields([tag.name for tag in dag.tags or ()], "tags"),
                description=dag.description or "",
                url=f"{self.settings.url}/dags/{segment(dag.dag_id)}",
                owner=", ".join(dag.owners),
                is_paused=dag.is_paused,
                schedule=dag.schedule,
            )

    def probes(self) -> Iterator[Probe]:
        since = (datetime.now(UTC) - timedelta(days=30)).isoformat()
        failed = first_of(lambda: self._tasks("~", "~", state="failed", end_date_gte=since))

        def read_log() -> None:
            with suppress(NotFound):  # Airflow checks the permission before it looks for the log.
                for task in failed():
                    self._log(task)

        yield (
            RUNS,
            first_of(lambda: self.api.list_by_offset("/dags/~/dagRuns", Page[DagRun], state="running")),
        )
        yield TASKS, failed
        yield LOGS, read_log
        yield IMPORT_ERRORS, first_of(lambda: self.api.list_by_offset("/importErrors", Page[BrokenFile]))

    def rerun_probes(self) -> list[Probe]:
        def pretend_to_clear() -> None:
            # A dry run changes nothing, and the date keeps its list of tasks empty.
            body = {"dry_run": True, "start_date": (datetime.now(UTC) + timedelta(days=365)).isoformat()}
            for dag in [dag for dag in self.dags if not dag.has_import_errors][:1]:
                self.api.post(f"/dags/{segment(dag.dag_id)}/clearTaskInstances", Cleared, body)

        return [(CLEAR, pretend_to_clear)]

    def runs(self, window: Window) -> Iterator[SourceEvent]:
        since = window.since.isoformat()
        failed: dict[tuple[str, str], list[TaskInstance]] = {}
        # Only its last tasks decide a run's state, so a successful or unfinished run may have failed tasks.
        with window.isolate_errors():
            for task in self._tasks("~", "~", state="failed", end_date_gte=since):
                failed.setdefault((task.dag_id, task.dag_run_id), []).append(task)
        # Unfinished runs are listed first, so that a run that ends in between is in at least one list.
        list_runs = partial(self.api.list_by_offset, "/dags/~/dagRuns", Page[DagRun], order_by="id")
        running = list(list_runs(state="running"))
        ended = list_runs(state=["success", "failed"], end_date_gte=since)

        def failed_in(run: DagRun) -> list[TaskInstance]:
            return failed.get((run.dag_id, run.dag_run_id), [])

        for run in window.unseen(ended):
            is_old_success = run.state == "success" and window.is_history(run.end_date) and not failed_in(run)
            listed, unreadable = [], len(self.unreadable)
            if not is_old_success:
                with window.isolate_errors():
                    listed = list(self._tasks(run.dag_id, run.dag_run_id))
            # Airflow 2 lists a run's tasks in no fixed order, so paging could miss a failed one.
            event = self._run_event(run, [*failed_in(run), *listed])
            if len(self.unreadable) > unreadable:
                window.read_errors.append(self.unreadable[-1])
            elif listed:
                event.defined_tasks = sorted({step.source_id for step in event.steps})
                event.subset = event.subset or subset_of(event.status, event.steps)
            yield event
        for run in window.unseen(running, lambda run: (run, failed_in(run))):
            yield self._run_event(run, failed_in(run))
        yield from self._import_errors(window)

    def health_problem(self) -> str:
        health = self.api.get("/monitor/health" if self.is_3 else "/health", Health)
        parts = {"scheduler": health.scheduler, "database": health.metadatabase}
        parts["DAG processor"] = health.dag_processor or Component()
        unhealthy = [name for name, part in parts.items() if part.status == "unhealthy"]
        return f"Airflow reports its {' and '.join(unhealthy)} as unhealthy." if unhealthy else ""

    def fetch(self, target: FetchTarget) -> Iterator[SourceEvent]:
        """Reads a failed try, to find out whether it was the task's last."""
        run = self.api.get(_run_path(target["dag"], target["run"]), DagRun)
        # Only the log's URL shows which round of a loop the task belongs to.
        link = urlsplit(target.get("url", ""))
        region = {name: value for name, value in parse_qsl(link.query) if name.startswith("region_")}
        is_mapped = "/mapped/" in link.path if region else target["index"] != str(UNMAPPED)
        index = f"/{target['index']}" if is_mapped else ""
        path = f"{_run_path(target['dag'], target['run'])}/taskInstances/{segment(target['task'])}{index}"
        task = self.api.get(path, TaskInstance, **region)
        if task.state == "running" and task.try_number <= int(target["try"]):
            raise NotReady
        if task.state == "failed":
            event = self._run_event(run, [task], with_errors=not target.get("has_error"))
            # The run's end is not sent here, because it needs all the tasks. It has its own event.
            event.status, event.ended_at = "", None
            yield event

    def rerun(self, job: str, run: str) -> RerunStarted:
        dag = f"/dags/{segment(job)}"
        if self.api.get(dag, Dag).is_paused:
            raise RerunRefused("The DAG is paused, so its tasks would not run. Unpause it in Airflow first.")
        if not any(self._tasks(job, run, state="failed")):
            raise RerunRefused("Airflow shows no failed task in this run. It may be running again already.")
        # By default Airflow only pretends, clears every run, and (in version 2) leaves the run failed.
        body = {"dag_run_id": run, "dry_run": False, "only_failed": True, "reset_dag_runs": True}
        cleared = self.api.post_once(f"{dag}/clearTaskInstances", Cleared, body).task_instances
        if not cleared:
            raise RerunRefused("Airflow found no task to clear. The run may be running again already.")
        return RerunStarted(f"Airflow cleared {format_count(len(cleared), 'task')}.")

    def _tasks(self, dag: str, run: str, **filters: str) -> Iterator[TaskInstance]:
        """`~` stands for every DAG or run."""
        return self.api.list_by_offset(f"{_run_path(dag, run)}/taskInstances", Page[TaskInstance], **filters)

    def _run_event(self, run: DagRun, tasks: Iterable[TaskInstance], with_errors: bool = True) -> RunEvent:
        at = run.end_date or run.start_date or run.logical_date or datetime.now().astimezone()
        dag, run_id = f"{self.settings.url}/dags/{segment(run.dag_id)}", segment(run.dag_run_id)
        url = f"{dag}/runs/{run_id}" if self.is_3 else f"{dag}/grid?dag_run_id={run_id}"
        steps, logs_left = [], MAX_LOGS_PER_RUN if with_errors else 0
        latest = {(task.task_id, task.index): task for task in sorted(tasks, key=lambda task: task.round)}
        for task in latest.values():
            if not run.has_ended and task.end_date and run.start_date and task.end_date < run.start_date:
                continue  # It failed before the run was cleared.
            reads_log = task.state == "failed" and logs_left > 0
            logs_left -= reads_log
            step = self._step(task, run, at, url, self._error(task) if reads_log else "")
            steps += _as_cut_short(step) if _was_marked_with_its_run(task, run) else [step]
        task_notes = [note for task in latest.values() for note in task.task_notes(task.task_id)]
        return RunEvent(
            JobEvent(run.dag_id),
            run.dag_run_id,
            at,
            status=run.state if run.has_ended else "in_progress",
            attempt=attempt_of(run.start_date),
            started_at=run.start_date,
            ended_at=run.end_date,
            interval=interval_of(run.run_type, run.logical_date, run.data_interval_start),
            url=url,
            trigger=run.run_type,
            failure_stands=run.start_date is not None,
            steps=steps,
            subset=subset_if_missing(run, *RUN_DATES),
            notes=run.notes + task_notes,
        )

    def _step(self, task: TaskInstance, run: DagRun, at: datetime, run_url: str, error: str) -> StepEvent:
        name = segment(task.task_id)
        mapped = "" if task.map_index == UNMAPPED else f"/mapped/{task.map_index}"
        region = f"?{urlencode(task.region)}" if task.region else ""
        page = f"/tasks/{name}{mapped}{region}" if self.is_3 else f"&task_id={name}&tab=logs"
        return StepEvent(
            task.task_id,
            state_in_attempt(task.state or "none", task.end_date, run.start_date),
            task.end_date or at,
            index=task.index,
            try_number=task.try_number,
            started_at=task.start_date,
            ended_at=task.end_date,
            error=error or (task.state == "failed" and task.state_reason) or "",
            url=run_url + page,
        )

    def _error(self, task: TaskInstance) -> str:
        """Empty if the log cannot be read, because that must not delay the failure."""
        if not self.can_read_logs:
            return ""
        try:
            return self._log(task)
        except VendorError as error:
            # Stop trying, or a log store that is down would cost a timeout for every failed task.
            self.can_read_logs = isinstance(error, NotFound)
            if error.is_denial:
                self.lacking.add(LOGS)
            return ""

    def _log(self, task: TaskInstance) -> str:
        """The error in the log of the task's last try."""
        path = f"{_run_path(task.dag_id, task.dag_run_id)}/taskInstances/{segment(task.task_id)}"
        reply = self.api.send(
            "GET",
            f"{path}/logs/{max(task.try_number, 1)}",
            params={"map_index": task.map_index, "full_content": True, **task.region},
            headers={"Accept": "application/json" if self.is_3 else "text/plain"},
            timeout=LOG_SECONDS,
        )
        return _error_in_records(self.api.read(reply, Log)) if self.is_3 else _error_in_text(reply.text)

    def _import_errors(self, window: Window) -> Iterator[SourceEvent]:
        unreadable = len(self.unreadable)
        try:
            files = list(self.api.list_by_offset("/importErrors", Page[BrokenFile]))
        except CredentialsRefused:
            self.lacking.add(IMPORT_ERRORS)
            return
        known: dict[str, dict[str, str]] = window.memory.setdefault("import_errors", {})
        broken: dict[str, dict[str, str]] = {}
        for file in files:
            owners = [dag.dag_id for dag in self.dags if _defines(file, dag)] or [_file_job(file.filename)]
            for job in owners:
                # Airflow updates an error's time at every parse, so the first collection to see it names it.
                first_seen = known.setdefault(job, {}).setdefault(file.filename, window.since.isoformat())
                broken.setdefault(job, {})[file.filename] = first_seen
                yield ProblemEvent(
                    JobEvent(job, name=file.filename if job == _file_job(file.filename) else ""),
                    Condition.IMPORT_ERROR.value,
                    f"import {first_seen}",
                    window.until,
                    error=file.stack_trace,
                    subject=file.filename,
                )
        if len(self.unreadable) > unreadable:
            return  # A file that is missing from an incomplete list may still be broken.
        for job, filenames in known.items():
            for filename in filenames.keys() - broken.get(job, {}).keys():
                is_dag = job != _file_job(filename)
                yield ClearedEvent(JobEvent(job, is_active=is_dag), filename, window.until)
        window.memory["import_errors"] = broken


def _was_marked_with_its_run(task: TaskInstance, run: DagRun) -> bool:
    """A person's mark ends the run before its running tasks. The scheduler ends a run only after them."""
    are_green = task.state == run.state == "success"
    return bool(are_green and task.end_date and run.end_date and task.end_date > run.end_date)


def _as_cut_short(step: StepEvent) -> list[StepEvent]:
    """What OpenLineage reports for such a task: a start, and no end but the run's."""
    return [replace(step, status="in_progress", ended_at=None), replace(step, is_outcome=True)]


def _run_path(dag_id: str, run_id: str) -> str:
    return f"/dags/{segment(dag_id)}/dagRuns/{segment(run_id)}"


def _defines(file: BrokenFile, dag: Dag) -> bool:
    return file.filename in (dag.fileloc, dag.relative_fileloc) and file.bundle_name == dag.bundle_name


def _file_job(filename: str) -> str:
    """The id of the job for a file that has no DAG yet. It cannot clash: a DAG's id has no colon."""
    return f"file:{filename}"


def _error_in_records(log: Log) -> str:
    """For Airflow 3. The API has a task's error only in its log."""
    records = [line if isinstance(line, LogLine) else LogLine(event=line) for line in log.content]
    for record in reversed(records):
        if record.event == _TASK_FAILED and record.error_detail:
            # The list starts with the exception that ended the task, and ends with its root cause.
            ends = record.error_detail[0], record.error_detail[-1]
            return "\nCaused by: ".join(dict.fromkeys(f"{end.exc_type}: {end.exc_value}" for end in ends))
    return _last_lines(str(record.event) for record in records if record.level in ("error", "critical"))


def _error_in_text(log: str) -> str:
    """For Airflow 2."""
    _, found, rest = log.rpartition(f"{_TASK_FAILED}\n")
    if not found:
        return _last_lines(line for line in log.splitlines() if " ERROR - " in line)
    record = mask_secrets(_NEXT_RECORD.split(rest, maxsplit=1)[0])
    lines = record.rpartition(_TRACEBACK)[2].strip("\n").splitlines()
    first = next((place for place, line in enumerate(lines) if not line.startswith(" ")), 0)
    return "\n".join(lines[first : first + MAX_ERROR_LINES])


def _last_lines(errors: Iterable[str]) -> str:
    return "\n".join(mask_secrets("\n".join(errors)).split("\n")[-MAX_ERROR_LINES:])
