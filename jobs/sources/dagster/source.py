"""Turns Dagster's replies into events. A job's group is its code location, and each asset is a table."""

import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Self

from pydantic import Field, SecretStr, model_validator

from jobs.conditions import Condition
from jobs.events import (
    PARTITION,
    CheckEvent,
    ClearedEvent,
    JobEvent,
    ProblemEvent,
    RunEvent,
    StepEvent,
    tag_text,
)
from jobs.formats.base import Id, Shape
from jobs.formats.checks import table_name
from jobs.schedules import AIRFLOW_DIALECT
from jobs.sources.base import (
    BuiltTable,
    Collected,
    EventList,
    FetchTarget,
    NotReady,
    RerunRefused,
    RerunStarted,
    Source,
    Traits,
    Window,
)
from jobs.sources.dagster.api import (
    TICKS_READ,
    Asset,
    AssetKey,
    Automation,
    DagsterApi,
    Details,
    Evaluation,
    Job,
    Location,
    Repository,
    Run,
    Step,
    Tag,
    group_of,
    time_of,
)
from jobs.sources.schedules import airflow_schedule
from jobs.vendors.api import NotFound, VendorApi, VendorError, segment
from jobs.vendors.connection import BaseUrl, Connection, basic_header

# Dagster runs assets in this job when a person or an automation condition asks for them.
ASSET_JOB = "__ASSET_JOB"
# The job of a schedule or sensor whose target is a selection of assets has this before the name of either.
ANONYMOUS_JOB = "__anonymous_asset_job_"
SCRIPT_JOB = "__ephemeral_asset_job__"  # of `dagster.materialize`
STATUSES = {
    "SUCCESS": "success",
    "FAILURE": "failed",
    "CANCELED": "cancelled",
    "SKIPPED": "skipped",
    **dict.fromkeys(["QUEUED", "NOT_STARTED", "MANAGED", "STARTING"], "queued"),
}
# A failed run alerts after all, if its retry has not started by then.
MAX_WAIT_FOR_RETRY = timedelta(minutes=30)
# Dagster says whether it will retry a run just after it has marked the run as failed.
SECONDS_FOR_RETRY_TAG = 3
# A new tag makes an old run count as changed. The sensor then reports it, but it is no news.
OLDEST_REPORTED = timedelta(days=1)
# The first collection reads the steps and checks of only this many successful runs, the latest.
MAX_DETAILED_HISTORY = 200
# After this many collections have failed to read a run's details, the run is stored without them.
MAX_TRIES = 5
MAX_METADATA = 10
# The time of an event that must not replace the end of a run that is known.
_LONG_AGO = datetime.fromtimestamp(0, UTC)
_DYNAMIC_STEP = re.compile(r"(.+)\[(.*)\]")
_DATE_PARTITION = re.compile(r"([0-9]{4}-[0-9]{2}-[0-9]{2})(?:-([0-9]{2}:[0-9]{2}))?")
_CRASHED = re.compile(r"was terminated by signal|unexpectedly exited")
_STEPS_FAILED = re.compile(r"Steps failed: |\ADagsterSubprocessError")
_TIMED_OUT = re.compile(r"(?i)exceed(?:ed|ing) maximum runtime")


Problem = tuple[JobEvent, Condition, str, str]  # with its subject and its error


class DagsterConnection(Connection):
    url: BaseUrl = Field(
        title="Address",
        description="Of the web server, such as http://dagster:3000 or https://acme.dagster.cloud/prod",
    )
    ui_url: BaseUrl | None = Field(
        default=None, title="Address for links", description="Only if people open Dagster at another address."
    )
    token: SecretStr | None = Field(default=None, title="User token", description="Only for Dagster+.")
    username: str = Field(default="", description="Only if a proxy asks for Basic authentication.")
    password: SecretStr | None = None

    @model_validator(mode="after")
    def has_whole_login(self) -> Self:
        if self.username and not self.password:
            raise ValueError("Give the password for this user")
        return self


class ChangedRun(Shape):
    id: Id
    status: str = ""


class SensorReport(Shape):
    """The body that our sensor posts."""

    runs: list[ChangedRun] = Field(min_length=1, max_length=100)


@dataclass
class Log:
    """What a run's events say. The dictionaries are by step."""

    run_error: str = ""
    crashes: dict[str, str] = field(default_factory=dict)  # the run's own has the empty key
    errors: dict[str, str] = field(default_factory=dict)
    planned: dict[str, list[AssetKey]] = field(default_factory=lambda: defaultdict(list))
    checked: dict[str, list[AssetKey]] = field(default_factory=lambda: defaultdict(list))
    materialized: set[AssetKey] = field(default_factory=set)
    evaluations: list[tuple[str, Evaluation]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def has_timed_out(self) -> bool:
        return bool(_TIMED_OUT.search(self.run_error))

    def assets_at_fault(self, step: str) -> list[AssetKey]:
        """For a failed step. One that builds many assets, as dbt's does, may have built most of them."""
        missing = [key for key in self.planned.get(step, ()) if key not in self.materialized]
        failed = [result.asset for own, result in self.evaluations if own == step and not result.success]
        return list(dict.fromkeys(missing or failed or self.planned.get(step) or self.checked.get(step, [])))

    def assets_left_broken(self) -> set[AssetKey]:
        """For a failed run. Empty if a step without assets failed, because that may affect the whole job."""
        if self.run_error:
            return {key for keys in self.planned.values() for key in keys} - self.materialized
        by_step = [self.assets_at_fault(step) for step in self.errors]
        return {key for keys in by_step for key in keys} if all(by_step) else set()


class Dagster(Source[DagsterConnection]):
    name = "dagster"
    traits = Traits(
        problem_conditions=(Condition.IMPORT_ERROR,),
        # Both use the library croniter.
        cron_dialect=AIRFLOW_DIALECT,
        rename_makes_new_job=True,
        rerun_effect="Starts a new run from the failed steps, like “Re-execute from failure” in Dagster.",
        rerun_needs="On Dagster+, the token's user needs the Launcher role.",
        can_rerun=lambda job, trigger: trigger != "script",
        summary="Its API and a sensor",
        connection_advice="Open-source Dagster needs only the address.",
        steps_label="Steps",
    )
    connection = DagsterConnection
    # The sensor cannot report that its own code location or the daemon is down.
    every_minutes = 5

    def connect(self) -> VendorApi:
        settings, headers = self.settings, {}
        if settings.token:
            headers["Dagster-Cloud-Api-Token"] = settings.token.get_secret_value()
        if settings.username and settings.password:
            headers |= basic_header(settings.username, settings.password)
        return VendorApi(f"{settings.url.removesuffix('/graphql')}/graphql", lambda: headers)

    @cached_property
    def dagster(self) -> DagsterApi:
        return DagsterApi(self.api)

    @cached_property
    def locations(self) -> list[Location]:
        locations = self.dagster.locations()
        assets = [asset for own in locations for found in own.repositories or () for asset in found.assets]
        # An asset that one location builds is also a bare dependency in the others.
        self.assets.update((asset.key, asset) for asset in sorted(assets, key=_is_defined_here))
        return locations

    @cached_property
    def assets(self) -> dict[AssetKey, Asset]:
        """Those that have been read so far."""
        return {}

    @property
    def pages(self) -> str:
        return (self.settings.ui_url or self.settings.url).removesuffix("/graphql")

    # Jobs

    def jobs(self) -> Iterator[JobEvent]:
        for group, repository in self._repositories():
            for job in repository.jobs:
                event = self._described(job, group)
                _set_schedule(event, repository)
                yield event

    def cannot_list(self, group: str) -> bool:
        names = (location.name for location in self.locations if location.repositories is None)
        return any(group == name or group.endswith(f"@{name}") for name in names)

    @property
    def empty_listing(self) -> str:
        broken = [location.name for location in self.locations if location.repositories is None]
        return f"Dagster has not loaded the code location {broken[0]}." if broken else ""

    def health_problem(self) -> str:
        # A deployment that never had a daemon does not need one.
        stopped = [
            daemon.name.lower().replace("_", " ")
            for daemon in self.dagster.daemons()
            if daemon.required and daemon.healthy is False and daemon.last_heartbeat
        ]
        return f"Dagster reports these daemons as stopped: {', '.join(sorted(stopped))}." if stopped else ""

    def _repositories(self) -> Iterator[tuple[str, Repository]]:
        for location in self.locations:
            for repository in location.repositories or ():
                yield group_of(location.name, repository.name), repository

    def _described(self, job: Job, group: str) -> JobEvent:
        page = "assets" if job.name.startswith("__") else f"jobs/{segment(job.name)}"
        return JobEvent(
            _job_id(job.name),
            name=_job_name(job.name),
            group=group,
            **job.tag_fields(_own_tags(job.tags), "tags"),
            description=job.description or "",
            url=f"{self._location_page(group)}/{page}",
            owner=None if job.lacks("owners") else ", ".join(owner.name for owner in job.owners),
        )

    def _problems(self, window: Window) -> Iterator[Collected]:
        """What keeps runs from starting. Each alerts once, and is cleared when it is gone."""
        # By a key: the job, its group, the subject, and when it was first seen.
        known: dict[str, list[str]] = window.memory.setdefault("problems", {})
        gone = set(known)
        for job, condition, subject, error in (*self._load_errors(), *self._failed_ticks()):
            gone.discard(key := f"{job.source_id} {job.group} {subject}")
            since = known.setdefault(key, [job.source_id, job.group, subject, window.since.isoformat()])[-1]
            yield ProblemEvent(job, condition.value, f"since {since}", window.until, error, subject)
        listed = {(job.source_id, job.group) for job in self.jobs()} if gone else set()
        for key in () if self.unreadable else sorted(gone):
            job_id, group, subject, _ = known[key]
            if not self.cannot_list(group):
                job = JobEvent(job_id, group=group, is_active=(job_id, group) in listed)
                yield ClearedEvent(job, subject, window.until)
                del known[key]

    def _load_errors(self) -> Iterator[Problem]:
        """A code location that cannot be loaded is one failure, however many jobs it had."""
        for location in self.locations:
            if location.loaded and location.repositories is None:
                name, url = f"Code location {location.name}", f"{self.pages}/deployment/locations"
                # Its id cannot clash: the name of a job has no colon.
                job = JobEvent(f"location:{location.name}", name=name, group=location.name, url=url)
                yield job, Condition.IMPORT_ERROR, location.name, location.loaded.text

    def _failed_ticks(self) -> Iterator[Problem]:
        """A sensor is tried again within a minute or so. One failure of it is therefore no news."""
        for group, repository in self._repositories():
            for schedule in repository.schedules:
                if error := _lasting_error(schedule, ticks=1):
                    job = JobEvent(schedule.job, group=group)
                    yield job, Condition.TASK_FAILURE, f"schedule {schedule.name}", error
            for sensor in repository.sensors:
                if error := _lasting_error(sensor, TICKS_READ):
                    url = f"{self._location_page(group)}/sensors/{segment(sensor.name)}"
                    job = JobEvent(f"sensor:{sensor.name}", f"Sensor {sensor.name}", group, url=url)
                    subject = f"sensor {sensor.name}" if sensor.jobs else "evaluation"
                    job = JobEvent(min(sensor.jobs), group=group) if sensor.jobs else job
                    yield job, Condition.TASK_FAILURE, subject, error

    def _location_page(self, group: str) -> str:
        return f"{self.pages}/locations/{segment(group).replace('%40', '@')}"

    # Lineage

    def _declared_lineage(self, window: Window) -> Iterator[Collected]:
        """`ASSET_JOB` could build every asset, but it counts as the writer only where no other job does."""
        if self.unreadable:
            return
        tables: dict[tuple[str, str], list[BuiltTable]] = defaultdict(list)
        for group, repository in self._repositories():
            for asset in filter(_is_defined_here, repository.assets):
                named = [job for job in asset.jobs if _job_id(job) != ASSET_JOB]
                for job in named or [ASSET_JOB]:
                    task = asset.ops[-1] if asset.is_materializable and asset.ops else ""
                    tables[job, group].append(self._built_table(asset.key, task))
        earlier = [(job, group) for job, group in window.memory.get("lineage", ())]
        listed = {(job.source_id, job.group) for job in self.jobs()}
        keys = dict.fromkeys([*tables, *(key for key in earlier if not self.cannot_list(key[1]))])
        for job, group in window.unseen(keys, lambda key: (key, tables.get(key))):
            event = JobEvent(job, name=_job_name(job), group=group, is_active=(job, group) in listed)
            yield EventList(items=[event], tables=tables.get((job, group), []))
        window.memory["lineage"] = [*tables, *(key for key in earlier if self.cannot_list(key[1]))]

    def _built_table(self, key: AssetKey, task: str) -> BuiltTable:
        sources = sorted(self._table(other) for other in self._asset(key).dependencies)
        return BuiltTable(name=self._table(key), sources=sources, task=task, owners=self._owners([key]))

    def _asset(self, key: AssetKey) -> Asset:
        return self.assets.get(key) or Asset(key=key)

    def _table(self, key: AssetKey) -> str:
        """The warehouse's table if the asset names one, and otherwise the key, as Dagster shows it."""
        for entry in self._asset(key).metadata:
            if entry.label == "dagster/table_name" and isinstance(entry.value, str) and entry.value:
                return table_name(entry.value)
        name = "/".join(key)
        return '"' + name.replace('"', '""') + '"' if re.search(r'[.:"`]', name) else name

    def _owners(self, keys: Iterable[AssetKey]) -> list[str]:
        return sorted({owner.name for key in keys for owner in self._asset(key).owners})

    def _load_assets(self, keys: Collection[AssetKey]) -> None:
        if unknown := [key for key in keys if key not in self.assets]:
            found = self.dagster.assets(keys=[{"path": key} for key in unknown])
            self.assets.update({key: Asset(key=key) for key in unknown} | {own.key: own for own in found})

    # Runs

    def runs(self, window: Window) -> Iterator[Collected]:
        # Lineage goes first, so that the alert for a failure can name the affected assets.
        yield from self._declared_lineage(window)
        yield from self._problems(window)
        # By id, the job and group of each run that is unfinished, or that waits for its retry.
        watched: dict[str, list[str]] = window.memory.setdefault("watched", {})
        since = window.since.timestamp()
        # Running ones are listed first, so that a run that ends in between is in at least one list.
        listed = [*self.dagster.runs(statuses=["STARTED"]), *self.dagster.runs(updatedAfter=since)]
        runs = {run.id: run for run in listed if (run.ended or since) >= since}
        runs |= self.dagster.runs_by_id(sorted(watched.keys() - runs.keys()))
        for run_id in () if self.unreadable else sorted(watched.keys() - runs.keys()):
            job, group = watched.pop(run_id)  # It was deleted.
            yield RunEvent(
                JobEvent(job, group=group),
                run_id,
                _LONG_AGO,
                "cancelled",
                ended_at=window.until,
                has_unique_id=True,
            )
        yield from self._changed_runs(window, runs, watched)
        for run in runs.values():
            if (retry := runs.get(run.tag("auto_retry_run_id"))) and retry.status in ("SUCCESS", "FAILURE"):
                watched.pop(run.id, None)

    def _changed_runs(
        self, window: Window, runs: dict[str, Run], watched: dict[str, list[str]]
    ) -> Iterator[Collected]:
        ordered = sorted(runs.values(), key=lambda run: run.created or 0)
        old = [run.id for run in ordered if run.status == "SUCCESS" and window.is_history(time_of(run.ended))]
        undetailed = set(old[:-MAX_DETAILED_HISTORY])
        tries = {key: count for key, count in window.memory.get("tries", {}).items() if key in runs}
        window.memory["tries"] = tries
        states = (self._with_retry_state(run, runs) for run in ordered)
        for run, will_retry in window.unseen(states, lambda state: (state[0].id, state[0].status, state[1])):
            if will_retry or not run.has_ended:
                watched[run.id] = [_job_id(run.job), run.group]
            with window.isolate_errors():
                if run.id in undetailed:
                    yield self._bare_event(run, covers_all_tasks=not _is_shared(run.job))
                else:
                    tries[run.id] = tries.get(run.id, 0) + 1
                    yield from self._run_events(run, will_retry, is_last_try=tries[run.id] >= MAX_TRIES)
                    del tries[run.id]
                if run.has_ended and not will_retry:
                    watched.pop(run.id, None)

    def fetch_targets(self, body: bytes) -> list[FetchTarget]:
        runs = SensorReport.model_validate_json(body).runs
        ended = ("SUCCESS", "FAILURE", "CANCELED")
        return [{"run": run.id, "has_ended": "yes" if run.status in ended else ""} for run in runs]

    def fetch(self, target: FetchTarget) -> Iterator[Collected]:
        run = self.dagster.runs_by_id([target["run"]]).get(target["run"])
        if run is None or (run.ended and run.ended < time.time() - OLDEST_REPORTED.total_seconds()):
            return
        runs = {run.id: run}
        if run.status == "CANCELED" and run.parent and run.tag("retry_number"):
            runs |= self.dagster.runs_by_id([run.parent])  # It has lost the retry that it waited for.
        for own in list(runs.values()):
            with suppress(NotFound):
                yield from self._run_events(*self._with_retry_state(own, runs), may_be_new_job=True)
        if target["has_ended"] and not run.has_ended:
            raise NotReady

    def _with_retry_state(self, run: Run, runs: dict[str, Run]) -> tuple[Run, bool]:
        """Whether the outcome of a retry stands for this run's failure. Adds the retry to `runs`."""
        if run.status != "FAILURE" or not run.ended:
            return run, False
        if not run.tag("will_retry") and (wait := run.ended + SECONDS_FOR_RETRY_TAG - time.time()) > 0:
            time.sleep(min(wait, SECONDS_FOR_RETRY_TAG))
            run = self.dagster.runs_by_id([run.id]).get(run.id, run)
        if run.tag("will_retry") != "true":
            return run, False
        is_overdue = time.time() > (run.ended or 0) + MAX_WAIT_FOR_RETRY.total_seconds()
        if (retry_id := run.tag("auto_retry_run_id")) and retry_id not in runs:
            runs.update(self.dagster.runs_by_id([retry_id]))
        status = STATUSES.get(retry.status) if (retry := runs.get(retry_id)) else "queued"
        return run, status != "cancelled" and not (status == "queued" and is_overdue)

    def _bare_event(self, run: Run, covers_all_tasks: bool = False) -> RunEvent:
        status, (date, partition) = STATUSES.get(run.status, "in_progress"), _partition_of(run)
        return RunEvent(
            JobEvent(_job_id(run.job), name=_job_name(run.job), group=run.group),
            run.id,
            time_of(run.ended or run.started or run.created) or datetime.now(UTC),
            status=status,
            started_at=None if status == "queued" else time_of(run.started),
            ended_at=time_of(run.ended) if run.has_ended else None,
            interval=date,
            place=partition and f"{PARTITION}{partition}",
            is_selection=_is_shared(run.job),
            url=f"{self.pages}/runs/{segment(run.id)}",
            trigger=_trigger_of(run),
            has_unique_id=True,
            covers_all_tasks=covers_all_tasks,
            notes=run.notes,
        )

    def _run_events(
        self, run: Run, will_retry: bool, is_last_try: bool = False, may_be_new_job: bool = False
    ) -> Iterator[Collected]:
        """If a detail cannot be read, it yields the run without that detail, and then raises."""
        event = self._bare_event(run)
        if not run.has_ended:
            yield event
            return
        event.will_retry = will_retry
        details, log, problem = Details(kind="Run"), Log(), None
        try:
            details = self.dagster.details(run.id)
            if run.status != "SUCCESS" or details.checks:
                self._describe_job(event, run, may_be_new_job)
                self._read_log(run, log)
            self._set_coverage(event, run, details)
        except NotFound:
            raise
        except VendorError as error:
            problem = error
        self._add_details(event, run, details.steps, log, has_whole_log=is_last_try or not problem)
        gave_up = [f"Some steps or checks could not be read: {problem}"] if problem and is_last_try else []
        # Creating the event again masks the secrets in what was added to it.
        event = replace(event, notes=[*gave_up, *event.notes, *details.notes, *log.notes])
        built = [self._built_table(key, step) for step, keys in log.planned.items() for key in keys]
        # The listing does not show what these runs build, but their failures need a place in the lineage.
        is_unlisted = built and not problem and (_is_shared(run.job) or not run.origin)
        yield EventList(items=[event], tables=built) if is_unlisted else event
        if problem and not is_last_try:
            raise problem

    def _read_log(self, run: Run, log: Log) -> None:
        for event in self.dagster.log(run.id, log.notes.append):
            step, message = event.step or "", event.message or ""
            error = event.error.text if event.error else ""
            if event.kind == "ExecutionStepFailureEvent":
                # For a killed process, only the event before this one says what happened.
                log.errors[step] = log.crashes.get(step, error) if "CrashException" in error else error
            elif event.kind == "EngineEvent" and (error or _CRASHED.search(message)):
                log.crashes[step] = message if _CRASHED.search(message) else error
            elif event.kind == "RunFailureEvent" and not log.has_timed_out:
                # For failed steps, its error repeats that of one of them.
                if not (log.errors and _STEPS_FAILED.search(error + message)):
                    log.run_error = error or "\n".join(filter(None, [log.crashes.get(""), message]))
            elif event.kind == "RunCancelingEvent" and _TIMED_OUT.search(message):
                log.run_error = message
            elif event.evaluation:
                log.evaluations.append((step, event.evaluation))
            elif event.asset and event.kind == "MaterializationEvent":
                log.materialized.add(event.asset)
            elif event.asset:
                is_check = event.kind == "AssetCheckEvaluationPlannedEvent"
                (log.checked if is_check else log.planned)[step].append(event.asset)
        keys = {key for own in (*log.planned.values(), *log.checked.values()) for key in own}
        self._load_assets(keys | {result.asset for _, result in log.evaluations})
        self._load_assets({other for key in keys for other in self._asset(key).dependencies})

    def _describe_job(self, event: RunEvent, run: Run, may_be_new: bool) -> None:
        """Monitors select jobs by tag, so a job must have its tags before its first failure is matched."""
        if not run.origin:
            event.job = replace(event.job, added_tags=_own_tags(run.tags))
        elif may_be_new and not _is_shared(run.job):
            # Its code location may be unable to load, which must not hold up the failure.
            with suppress(VendorError):
                event.job = self._described(self.dagster.job(run.selector), run.group)

    def _set_coverage(self, event: RunEvent, run: Run, details: Details) -> None:
        """A success of a part of a job does not recover the failure of a run of the whole job."""
        if _is_shared(run.job):
            return
        is_resumed = bool(run.tag("is_resume_retry") or run.tag("is_asset_resume_retry"))
        is_whole = not (details.selected_ops or run.tag("step_selection"))
        if details.selected_assets is not None:
            own = self.dagster.assets(job=run.selector) if run.origin and not is_resumed else []
            built = {asset.key for asset in own if asset.is_materializable}
            is_whole = is_whole and bool(own) and built <= set(details.selected_assets)
        if event.status != "success":
            event.work = "/" if is_whole else ""
        elif not (is_whole or is_resumed):
            event.work = "/part/"
        elif not (run.parent or details.left_out or details.selected_assets or details.selected_checks):
            event.defined_tasks = sorted({_task_of(step.key) for step in details.steps}) or None

    def _add_details(
        self, event: RunEvent, run: Run, steps: list[Step], log: Log, has_whole_log: bool
    ) -> None:
        # The cancellation of a run that took too long can overtake its failure.
        if log.has_timed_out:
            event.status, event.failure_stands = "timed_out", True
        indexes: dict[str, int] = defaultdict(int)
        for step in sorted(steps, key=lambda step: step.key):
            event.steps.append(own := self._step(event, step, log, run.tag("partition")))
            if own.source_id != step.key:
                own.index, indexes[own.source_id] = indexes[own.source_id], indexes[own.source_id] + 1
        failed = {step.key for step in steps if step.status != "SUCCESS"}
        event.checks = [
            self._check(event, step, result)
            for step, result in log.evaluations
            # A retry repeats only the steps that did not succeed. Without all assets, the tables are unknown.
            if has_whole_log and not (event.will_retry and step in failed)
        ]
        if event.status != "success":
            event.error = log.run_error
            event.failed_tables = sorted(map(self._table, log.assets_left_broken()))

    def _step(self, run: RunEvent, step: Step, log: Log, partition: str) -> StepEvent:
        status, error = STATUSES.get(step.status or "", "in_progress"), log.errors.get(step.key, "")
        was_stopped = status == "in_progress" or error.startswith("DagsterExecutionInterruptedError")
        if was_stopped and run.status == "cancelled":
            status, error = "cancelled", ""
        elif was_stopped and run.status != "success":
            status, error = "failed", log.run_error if log.has_timed_out else error or log.run_error
        results = (result for own, result in log.evaluations if own == step.key)
        checks = [result.name for result in results if _outcome(result) == "failed"]
        if checks and error.startswith("DagsterAssetCheckFailedError"):
            # In the words that let the alert see that the check is the cause.
            error = f"The check {', '.join(checks)} failed."
        elif error and partition:
            error += f"\nPartition: {partition}"
        assets = log.assets_at_fault(step.key) if status == "failed" else []
        tables, task = [self._table(key) for key in assets], _task_of(step.key)
        return StepEvent(
            task,
            status,
            time_of(step.ended) or run.at,
            try_number=len(step.attempts) or 1,
            started_at=time_of(step.started),
            ended_at=time_of(step.ended),
            error=f"{step.key}: {error}" if error and task != step.key else error,
            url=_step_url(run, step.key),
            table=tables[0] if len(tables) == 1 else "",
            reads=tables if len(tables) > 1 else [],
            owners=self._owners(assets),
        )

    def _check(self, run: RunEvent, step: str, result: Evaluation) -> CheckEvent:
        outcome, table = _outcome(result), self._table(result.asset)
        values = [f"{entry.label}: {entry.value}" for entry in result.metadata if entry.value is not None]
        lines = [] if result.success else [f"The check {result.name} on {table} failed."]
        return CheckEvent(
            result.name,
            outcome,
            time_of(result.at) or run.at,
            table,
            task=_task_of(step),
            error="\n".join(filter(None, [*lines, result.description, *values[:MAX_METADATA]])),
            url=_step_url(run, step),
        )

    # Re-run

    def rerun(self, job: str, run: str) -> RerunStarted:
        try:
            group = self.dagster.run_group(run)
        except NotFound:
            group = []
        if not (failed := next((own for own in group if own.id == run), None)):
            raise RerunRefused("Dagster no longer has this run.")
        later = [own for own in group if (own.created or 0) > (failed.created or 0)]
        if not failed.has_ended or failed.status == "SUCCESS":
            state = "succeeded, so it has no failed step" if failed.has_ended else "has not ended"
            raise RerunRefused(f"In Dagster, this run {state}.")
        if not failed.origin:
            raise RerunRefused("A command or a script started this run, so Dagster cannot launch it again.")
        if any(not own.has_ended or self._awaits_retry(own) for own in (failed, *later)):
            raise RerunRefused("Dagster is running it again already.")
        if any(own.status == "SUCCESS" and own.tag("is_resume_retry") for own in later):
            raise RerunRefused("It was run again already, and succeeded.")
        has_steps = bool(self.dagster.details(run).steps)
        launch = self.dagster.reexecute(run, "FROM_FAILURE" if has_steps else "ALL_STEPS")
        if not launch.run:
            raise RerunRefused(f"Dagster refused: {launch.message or launch.config_error or launch.kind}")
        summary = f"Dagster started a new run{' from the failed steps' if has_steps else ''}."
        return RerunStarted(summary, f"{self.pages}/runs/{segment(launch.run)}")

    def _awaits_retry(self, run: Run) -> bool:
        return not run.tag("auto_retry_run_id") and self._with_retry_state(run, {})[1]


def _is_shared(job: str) -> bool:
    """Whether each of its runs may build other assets."""
    return _job_id(job) in (ASSET_JOB, SCRIPT_JOB)


def _job_id(job: str) -> str:
    """Older versions of Dagster have one numbered asset job for each way of partitioning."""
    return ASSET_JOB if job.startswith(ASSET_JOB) else job


def _job_name(job: str) -> str:
    names = {ASSET_JOB: "Asset runs", SCRIPT_JOB: "Asset runs from scripts"}
    return names.get(_job_id(job)) or job.removeprefix(ANONYMOUS_JOB)


def _own_tags(tags: list[Tag]) -> list[str]:
    return [tag_text(tag.key, tag.value) for tag in tags if not tag.key.startswith("dagster")]


def _set_schedule(job: JobEvent, repository: Repository) -> None:
    schedules = [schedule for schedule in repository.schedules if schedule.job == job.source_id]
    sensors = [own for own in repository.sensors if job.source_id in own.jobs]
    statuses = [own.status for own in schedules] + [own.status for own in sensors]
    job.is_paused = bool(statuses) and "RUNNING" not in statuses and not _is_shared(job.source_id)
    # With several schedules, Tocsin learns when the job runs.
    current = [schedule for schedule in schedules if schedule.status == "RUNNING" or job.is_paused]
    timing = airflow_schedule(current[0].cron) if len(current) == 1 else {}
    job.schedule = timing and {**timing, "timezone": current[0].timezone or "UTC"}


def _lasting_error(automation: Automation, ticks: int) -> str:
    latest = automation.ticks[:ticks]
    if automation.status != "RUNNING" or [tick.status for tick in latest] != ["FAILURE"] * ticks:
        return ""
    return (latest[0].error and latest[0].error.text) or "Its evaluation failed."


def _is_defined_here(asset: Asset) -> bool:
    return bool(asset.is_materializable or asset.dependencies or asset.jobs or asset.metadata or asset.owners)


def _trigger_of(run: Run) -> str:
    if not run.origin:
        return "script"
    if run.tag("backfill"):
        return "backfill"
    if run.parent:
        return "retry"
    if run.tag("auto_materialize") or run.tag("from_automation_condition"):
        return "automation"
    return "scheduled" if run.tag("schedule_name") else "sensor" if run.tag("sensor_name") else "manual"


def _partition_of(run: Run) -> tuple[datetime | None, str]:
    """The date in the run's partition, and the rest of it, such as a region."""
    date, rest = None, []
    for part in (run.tag("partition") or run.tag("asset_partition_range_end")).split("|"):
        with suppress(ValueError):
            if found := _DATE_PARTITION.fullmatch(part):
                date = datetime.fromisoformat(f"{found[1]}T{found[2] or '00:00'}Z")
                continue
        rest.append(part)
    return date, "|".join(rest)


def _task_of(step: str) -> str:
    """The steps `load[eu]` and `load[us]` are one task, because the next run may have other keys."""
    return found[1] if (found := _DYNAMIC_STEP.fullmatch(step)) else step


def _step_url(run: RunEvent, step: str) -> str:
    quoted = segment(f'"{step}"')
    return f"{run.url}?selection={quoted}&logs=step%3A{segment(step)}"


def _outcome(result: Evaluation) -> str:
    return "passed" if result.success else "warned" if result.severity == "WARN" else "failed"
