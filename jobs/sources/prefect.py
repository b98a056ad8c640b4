"""Prefect 3, self-hosted or in Prefect Cloud, through its REST API.

A job is a deployment, named `flow/deployment`. The runs of a flow that have no deployment are one more job.
"""

import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit
from uuid import uuid4

import httpx
import pydantic
from pydantic import AliasPath, Field, SecretStr

from jobs.events import JobEvent, RunEvent, SourceEvent, StepEvent
from jobs.formats.base import Count, Id, Shape, Time, Tolerant, subset_if_missing
from jobs.sources.base import FetchTarget, NotReady, RerunRefused, RerunStarted, Source, Traits, Window
from jobs.statuses import RUN_FAILED, parse_status
from jobs.vendors.api import MAX_PAGES, ListReply, NotFound, VendorApi, VendorError, segment
from jobs.vendors.connection import BaseUrl, Connection, basic_header, fixed_token
from jobs.vendors.privileges import Privilege, Probe

FINAL = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
# By a state's type, or by its type and name. Users may give a state any name.
STATUSES = {
    "COMPLETED": "success",
    "COMPLETED Skipped": "skipped",
    "FAILED TimedOut": "timed_out",
    "CRASHED": "failed",
    "PENDING NotReady": "upstream_failed",
    **dict.fromkeys(["SCHEDULED", "PENDING"], "queued"),
    **dict.fromkeys(["RUNNING", "PAUSED", "CANCELLING"], "in_progress"),
}
# Prefect records tasks in the background, so they can appear after their run has ended. A failed run that
# shows no failed task waits this long for one, or until it is `SETTLED` if it shows an unfinished task.
# Any run is read again once it is `SETTLED` old.
TASK_WAIT, SETTLED = timedelta(seconds=4), timedelta(seconds=30)
# A webhook's run may have been retried already. Its attempts that ended longer ago than this are not news.
RECENT = timedelta(hours=1)
# A run that never started is found if it failed within this time after it was due.
MAX_LATENESS = timedelta(days=7)
# Each page starts a few rows early, so that no row is missed when others leave the listing meanwhile.
PAGE_OVERLAP = 5
MAX_ERRORS_PER_TASK = 20
MAX_ANCESTORS, MAX_SUBFLOWS = 10, 20
SEE_FLOWS = Privilege("the permissions to see flows and deployments", "Tocsin sees no jobs")
SEE_RUNS = Privilege("the permission to see flow runs", "Tocsin sees no failures")
_CLOUD_API = re.compile(r"https://api(\.[^/]*prefect\.cloud)/api/accounts/([^/]+)/workspaces/([^/]+)")
_ERROR_PREFIX = re.compile(r"\A(?:Flow|Task) run encountered an exception:? ")


class Row(Tolerant):
    id: Id


R = TypeVar("R", bound=Row)
S = TypeVar("S", bound=Shape)


class State(Tolerant):
    type: Id
    name: str | None = None
    timestamp: Time | None = None
    message: str | None = None
    child: str | None = Field(default=None, validation_alias=AliasPath("state_details", "child_flow_run_id"))

    @property
    def status(self) -> str:
        return STATUSES.get(f"{self.type} {self.name}") or STATUSES.get(self.type) or parse_status(self.type)

    @property
    def is_final(self) -> bool:
        return self.type in FINAL or self.has_failed

    @property
    def has_failed(self) -> bool:
        return self.type != "PENDING" and self.status in RUN_FAILED

    @property
    def error(self) -> str:
        if not self.has_failed:
            return ""
        text = _ERROR_PREFIX.sub("", self.message or "")
        return f"Crashed. {text}".strip() if self.type == "CRASHED" and "Crash" not in text else text


class Flow(Row):
    name: Id
    tags: list[str] = []


class Timetable(Shape):
    is_all_or_nothing = True
    cron: str = ""
    day_or: bool = True
    interval: float = Field(default=0, ge=0, lt=10**10)
    timezone: str | None = None

    @property
    def declared(self) -> dict[str, Any]:
        """As `JobEvent.schedule`. Empty for what crontab would read otherwise, and for an RRule."""
        zone = {"timezone": self.timezone or "UTC"}
        if self.interval:
            return {"interval_seconds": round(self.interval), **zone}
        days = self.cron.split()[2::2]
        is_crontab = "*" in days or (self.day_or and not any(day.startswith("*") for day in days))
        return {"cron": self.cron, **zone} if self.cron and is_crontab else {}


class DeploymentSchedule(Shape):
    active: bool = True
    schedule: Timetable


class Deployment(Flow):
    flow_id: Id
    description: str | None = None
    paused: bool = False
    schedules: list[DeploymentSchedule] = []


class FlowRun(Row):
    flow_id: Id
    state: State
    deployment_id: str | None = None
    parent_task_run_id: str | None = None
    tags: list[str] = []
    run_count: Count = 0
    retries: Count | None = Field(default=None, validation_alias=AliasPath("empirical_policy", "retries"))
    start_time: Time | None = None  # of the first attempt
    end_time: Time | None = None
    total_run_time: float | None = None
    auto_scheduled: bool = False
    creator: str | None = Field(default=None, validation_alias=AliasPath("created_by", "type"))

    @property
    def ran_once(self) -> bool:
        """Whether it went straight from its start to its end, so that its history need not be read."""
        if not (self.start_time and self.end_time == self.state.timestamp and self.end_time):
            return False
        pause = (self.end_time - self.start_time).total_seconds() - (self.total_run_time or 0)
        return self.run_count == 1 and abs(pause) < 0.01

    @property
    def will_retry(self) -> bool:
        """Whether Prefect will run it again if the current try fails."""
        return self.run_count <= (self.retries or 0)

    def has_retried_since(self, subflow: "FlowRun") -> bool:
        """Whether its current try began after the subflow ended."""
        began, ended = self.state.timestamp, subflow.state.timestamp
        return bool(self.run_count > 1 and began and ended and began > ended)

    @property
    def trigger(self) -> str:
        if self.auto_scheduled:
            return "scheduled"
        if self.parent_task_run_id:
            return "subflow"
        return "automation" if self.creator == "AUTOMATION" else "manual"

    def ended_within(self, period: timedelta) -> bool:
        """Also true just before its end, as Prefect's clock may be ahead."""
        return self.end_time is not None and abs(datetime.now(UTC) - self.end_time) < period


class TaskRun(Row):
    state: State
    name: str = ""
    task_key: str = ""
    dynamic_key: str = ""
    flow_run_id: str | None = None
    run_count: Count = 0
    flow_run_run_count: Count = 0  # 0 for the task that stands for a subflow
    start_time: Time | None = None
    end_time: Time | None = None

    @property
    def task(self) -> str:
        """The task's name. Its key ends with a hash of its code, and its run's name may be any text."""
        name, _, suffix = self.name.rpartition("-")
        if name and suffix in (self.dynamic_key, self.dynamic_key[:3]):
            return name
        return re.sub(r"-[0-9a-f]{8}\Z", "", self.task_key) or self.name or self.id

    @property
    def link_to_child(self) -> str:
        """The `parent` of the subflow that this task stands for."""
        return f"{self.flow_run_id}/{self.task}"


class Transition(Shape):
    status: str
    reason: str | None = Field(default=None, validation_alias=AliasPath("details", "reason"))


class CsrfToken(Shape):
    token: str


class Notification(Shape):
    """What the automation on the set-up page sends."""

    id: str = Field(pattern=r"^prefect\.flow-run\.[0-9a-f-]{36}$")
    state: str = ""


@dataclass
class Attempt:
    """From a run's start, or from a person's retry, to a final state. Automatic retries stay within it."""

    number: int
    state: State
    started_at: datetime | None = None
    ended_at: datetime | None = None
    # When each try began, by the run's `run_count` at that time.
    tries: dict[int, datetime | None] = field(default_factory=dict)

    def try_of(self, task: TaskRun) -> int | None:
        """None if the task belongs to another attempt."""
        if task.flow_run_run_count:
            return task.flow_run_run_count if task.flow_run_run_count in self.tries else None
        at = task.state.timestamp
        if at and self.ended_at and at > self.ended_at + SETTLED:
            return None
        return max((n for n, start in self.tries.items() if not (start and at) or start <= at), default=None)


class PrefectConnection(Connection):
    url: BaseUrl = Field(
        title="API address", description="Your PREFECT_API_URL, such as http://prefect.example.com:4200/api"
    )
    api_key: SecretStr | None = Field(default=None, title="API key", description="For Prefect Cloud.")
    auth_string: SecretStr | None = Field(
        default=None, description="For your own server, if it asks for one: USER:PASSWORD."
    )
    ui_url: BaseUrl | None = Field(
        default=None,
        title="Address for links",
        description="Only if browsers reach Prefect at another address than Tocsin does.",
    )

    @pydantic.field_validator("url")
    @classmethod
    def is_the_api(cls, url: str) -> str:
        parts = urlsplit(url)
        if (parts.hostname or "").endswith(".prefect.cloud") and not _CLOUD_API.fullmatch(url):
            raise ValueError("Give https://api.prefect.cloud/api/accounts/ACCOUNT_ID/workspaces/WORKSPACE_ID")
        return url if parts.path else f"{url}/api"

    @pydantic.model_validator(mode="after")
    def has_one_login(self) -> Self:
        if self.api_key and self.auth_string:
            raise ValueError("Give an API key or an auth string, but not both")
        if self.auth_string and ":" not in self.auth_string.get_secret_value():
            raise ValueError("An auth string has the form USER:PASSWORD")
        return self.needs_one_of(("api_key",)) if _CLOUD_API.fullmatch(self.url) else self

    @property
    def ui(self) -> str:
        if cloud := _CLOUD_API.fullmatch(self.url):
            return self.ui_url or cloud.expand(r"https://app\1/account/\2/workspace/\3")
        return self.ui_url or self.url.removesuffix("/api")


class Prefect(Source[PrefectConnection]):
    name = "prefect"
    traits = Traits(
        rename_makes_new_job=True,
        rerun_effect="Retries the flow run, as Prefect's Retry button does.",
        rerun_needs="In Prefect Cloud, the key must be allowed to run flows.",
        # Only a deployment's job has a slash, because Prefect allows none in the name of a flow.
        can_rerun=lambda job, trigger: "/" in job,
        summary="Its API and an automation",
    )
    connection = PrefectConnection
    every_minutes = 5  # Prefect does not repeat a webhook that failed.
    listing_privilege = SEE_FLOWS

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.flow_names: dict[str, str] = {}
        self.deployment_jobs: dict[str, str] = {}  # both by Prefect's id
        self.longest_page = 0

    def connect(self) -> VendorApi:
        key = self.settings.api_key
        return VendorApi(self.settings.url, fixed_token(key) if key else self._sign_in_to_server)

    def _sign_in_to_server(self) -> dict[str, str]:
        """With CSRF protection on, even a listing needs a token, because it is a POST."""
        client, account = str(uuid4()), {}
        if self.settings.auth_string:
            user, _, password = self.settings.auth_string.get_secret_value().partition(":")
            account = basic_header(user, SecretStr(password))
        headers = {**account, "Prefect-Csrf-Client": client}
        try:
            token = VendorApi(self.settings.url, account.copy).get("/csrf-token", CsrfToken, client=client)
        except VendorError as error:
            if error.status not in (404, 422):
                raise
            return headers
        return {**headers, "Prefect-Csrf-Token": token.token}

    def probes(self) -> Iterator[Probe]:
        def read_runs() -> None:
            for kind in ("flow_runs", "task_runs"):
                self.api.send("POST", f"/{kind}/filter", json={"limit": 1})

        yield SEE_RUNS, read_runs

    # Jobs

    def jobs(self) -> Iterator[JobEvent]:
        # Deployments are listed first, so that the flow of each is in the second list.
        deployments = list(self._list("deployments", Deployment, "CREATED_DESC"))
        flows = {flow.id: flow for flow in self._list("flows", Flow, "NAME_ASC")}
        self.flow_names.update({flow.id: flow.name for flow in flows.values()})
        for deployment in deployments:
            if deployment.flow_id in flows:
                yield self._deployment_job(deployment)
        deployed = {deployment.flow_id for deployment in deployments}
        for flow in flows.values():
            if flow.id not in deployed:
                # A flow seldom has tags. It then keeps those of its latest run.
                yield JobEvent(
                    flow.name, url=self._link("flows/flow", flow), **_tags(flow, flow.tags or None)
                )

    def _deployment_job(self, deployment: Deployment) -> JobEvent:
        name = self.deployment_jobs[deployment.id] = (
            f"{self._flow_name(deployment.flow_id)}/{deployment.name}"
        )
        active = [listed.schedule for listed in deployment.schedules if listed.active]
        is_whole = not deployment.lacks("schedules")
        return JobEvent(
            name,
            **_tags(deployment, deployment.tags),
            # `serve` writes this word for a flow that has no docstring.
            description="" if deployment.description == "None" else deployment.description or "",
            url=self._link("deployments/deployment", deployment),
            is_paused=deployment.paused or (is_whole and bool(deployment.schedules) and not active),
            schedule=active[0].declared if is_whole and len(active) == 1 else {},
        )

    def _flow_name(self, flow_id: str) -> str:
        if flow_id not in self.flow_names:
            self.flow_names[flow_id] = self.api.get(f"/flows/{segment(flow_id)}", Flow).name
        return self.flow_names[flow_id]

    def _job_of(self, run: FlowRun) -> JobEvent:
        if run.deployment_id in self.deployment_jobs:
            return JobEvent(self.deployment_jobs[run.deployment_id])
        if run.deployment_id:
            with suppress(NotFound):
                path = f"/deployments/{segment(run.deployment_id)}"
                return self._deployment_job(self.api.get(path, Deployment))
        url = f"{self.settings.ui}/flows/flow/{segment(run.flow_id)}"
        return JobEvent(self._flow_name(run.flow_id), url=url, **_tags(run, run.tags or None))

    # Runs

    def runs(self, window: Window) -> Iterator[SourceEvent]:
        # A run keeps its job when its deployment has just been deleted, or it would alert again.
        listed = dict(self.deployment_jobs)
        self.deployment_jobs |= window.memory.get("deployments", {}) | listed
        # Unfinished runs are listed first, so that a run that ends in between is in at least one list.
        unfinished = self._flow_runs(start_time={"is_null_": False}, end_time={"is_null_": True})
        ended = self._flow_runs(end_time={"after_": window.since.isoformat()})
        runs = sorted(
            (unfinished | self._failed_before_start(window.since) | ended).values(),
            key=lambda run: run.start_time or run.state.timestamp or window.until,
        )
        used = {run.deployment_id for run in runs} | listed.keys()
        window.memory["deployments"] = {key: job for key, job in self.deployment_jobs.items() if key in used}

        def version(run: FlowRun) -> object:
            if run.state.is_final:
                return run.id, run.state, run.ended_within(SETTLED)
            # A task can fail while its run's state stays the same. Abandoned runs are read only once a day.
            is_lively = window.until - (run.state.timestamp or window.until) < timedelta(days=1)
            return run.id, run.state, window.until if is_lively else window.until.date()

        for run in window.unseen(runs, version):
            with window.isolate_errors():
                is_old_success = run.state.type == "COMPLETED" and window.is_history(run.end_time)
                tasks = None if is_old_success and run.ran_once else self._tasks(run, window.read_errors)
                if _lacks_failed_task(run, tasks):
                    time.sleep(TASK_WAIT.total_seconds())
                    tasks = self._tasks(run, window.read_errors)
                yield from self._run_events(run, tasks, window.since, window.read_errors)

    def fetch_targets(self, body: bytes) -> list[FetchTarget]:
        sent = Notification.model_validate_json(body)
        # A sender that does not give the state is taken to report an end.
        has_ended = sent.state in ("", *FINAL)
        return [{"run": sent.id.rpartition(".")[2], "has_ended": "yes" if has_ended else ""}]

    def fetch(self, target: FetchTarget) -> Iterator[SourceEvent]:
        try:
            run = self._flow_run(target["run"])
        except NotFound:
            return
        errors: list[VendorError] = []
        tasks, is_settling = self._tasks(run, errors), run.ended_within(SETTLED)
        if _lacks_failed_task(run, tasks):
            raise NotReady
        since = (run.state.timestamp or datetime.now(UTC)) - RECENT
        events = list(self._run_events(run, tasks, since, errors))
        events += self._repeated_subflows(run, tasks, since, errors)
        yield from events
        if errors:
            raise errors[0]
        if is_settling or (
            target["has_ended"] and not any(e.ended_at for e in events if e.source_id == run.id)
        ):
            raise NotReady

    def _repeated_subflows(
        self, run: FlowRun, tasks: list[TaskRun] | None, since: datetime, errors: list[VendorError]
    ) -> Iterator[RunEvent]:
        """The subflows that succeeded in a parent's retry. Webhooks come in any order.

        A subflow's failure alerts if Tocsin has it and its parent's end, but not yet such a success.
        """
        try:
            calls = list(tasks or ()) if run.state.is_final and run.run_count > 1 else []
            if run.state.has_failed and (parent := self._parent_task(run)):
                calls.insert(0, parent)
            ids = [call.state.child for call in calls if call.state.child and call.state.child != run.id]
            for subflow in map(self._flow_run, ids[:MAX_SUBFLOWS]):
                if subflow.state.type == "COMPLETED":
                    yield from self._run_events(subflow, self._tasks(subflow, errors), since, errors)
        except NotFound:
            return
        except VendorError as error:
            errors.append(error)

    def rerun(self, job: str, run: str) -> RerunStarted:
        try:
            found = self._flow_run(run)
        except NotFound:
            raise RerunRefused("Prefect no longer has this flow run.") from None
        if not found.state.is_final:
            raise RerunRefused(f"The flow run is {found.state.name} in Prefect, so it has not ended.")
        if not found.state.has_failed:
            raise RerunRefused(
                f"The flow run is {found.state.name} in Prefect, so there is nothing to retry."
            )
        if not found.deployment_id:
            raise RerunRefused("The flow run has no deployment, so no worker can run it. Start it by hand.")
        try:
            self.api.get(f"/deployments/{segment(found.deployment_id)}", Deployment)
        except NotFound:
            raise RerunRefused("The flow run's deployment was deleted, so no worker can run it.") from None
        state = {"type": "SCHEDULED", "message": "Re-run from Tocsin"}
        done = self.api.post_once(f"/flow_runs/{segment(run)}/set_state", Transition, {"state": state})
        if done.status != "ACCEPT":
            raise RerunRefused(f"Prefect refused the retry. {done.reason or ''}".strip())
        return RerunStarted("Prefect scheduled the flow run again.")

    def _run_events(
        self, run: FlowRun, tasks: list[TaskRun] | None, since: datetime, errors: list[VendorError]
    ) -> Iterator[RunEvent]:
        """One for each attempt. `tasks` is None if they were not read. Failed reads go to `errors`."""
        job, parent, history = self._job_of(run), None, list[State]()
        if not run.ran_once:
            try:
                reply = self.api.send("GET", "/flow_run_states/", params={"flow_run_id": run.id})
                history = self._read(reply, State)[0]
            except VendorError as error:
                # The attempt is unknown, so the run is taken as its first. Only a failure is worth that risk.
                if not run.state.has_failed:
                    raise
                errors.append(error)
        parent_will_retry = None
        try:
            if (parent := self._parent_task(run)) and run.state.has_failed:
                ancestors = list(self._ancestors(parent))
                has_retried = parent.state.child not in (None, run.id)
                parent_will_retry = has_retried or any(
                    ancestor.will_retry or ancestor.has_retried_since(run) for ancestor in ancestors
                )
                # The subflow's alert can name its parent only if Tocsin knows the task that started it.
                for ancestor in ancestors[:1]:
                    yield from self._run_events(ancestor, self._tasks(ancestor, errors), since, errors)
        except VendorError as error:
            errors.append(error)
        *earlier, latest = _attempts(run, history)
        for attempt in (*(old for old in earlier if old.ended_at and old.ended_at >= since), latest):
            state, ended_at = attempt.state, attempt.ended_at
            at = ended_at or state.timestamp or datetime.now(UTC)
            steps = self._steps(attempt, tasks or [], at, will_retry=not ended_at and run.will_retry)
            # A flow's code decides which tasks it has, so each success lists them anew.
            is_complete = state.status == "success" and tasks is not None and not run.ended_within(SETTLED)
            yield RunEvent(
                job,
                run.id,
                at,
                status="in_progress" if attempt.started_at and not ended_at else state.status,
                attempt=f"retry {attempt.number}" if attempt.number else "",
                has_unique_id=True,
                started_at=attempt.started_at,
                ended_at=ended_at,
                # A retry repeats its own run's work, so it must not recover a later run's failure.
                interval=run.start_time,
                error=_run_error(state, steps),
                url=self._link("runs/flow-run", run),
                trigger=run.trigger,
                parent=parent.link_to_child if parent else "",
                parent_will_retry=parent_will_retry,
                broke_itself=state.type == "CRASHED",
                steps=steps,
                defined_tasks=[step.source_id for step in steps] or None if is_complete else None,
                covers_all_tasks=is_complete,
                subset=subset_if_missing(run, "start_time"),
                notes=[
                    *run.notes,
                    *state.notes,
                    *(n for task in tasks or () for n in task.task_notes(task.task)),
                ],
            )

    def _steps(
        self, attempt: Attempt, tasks: list[TaskRun], at: datetime, will_retry: bool
    ) -> list[StepEvent]:
        """All calls of one task are one step, because Prefect gives them no lasting index."""
        by_task: dict[str, dict[int, list[TaskRun]]] = defaultdict(lambda: defaultdict(list))
        for task in sorted(tasks, key=lambda task: (task.end_time or at, task.id)):
            if (number := attempt.try_of(task)) is not None:
                by_task[task.task][number].append(task)
        steps = []
        for name, tries in by_task.items():
            calls = tries[max(tries)]
            failed = [call for call in calls if call.state.has_failed]
            child = next((call for call in calls if call.state.child), None)
            if not (attempt.ended_at or failed or child):
                continue  # A later call may still fail.
            shown = (failed or [call for call in calls if call.state.status != "success"] or calls)[0]
            if failed and (will_retry or max(tries) < max(attempt.tries)):
                status = "up_for_retry"
            elif not (attempt.ended_at or failed):
                status = "in_progress"
            elif shown.state.type == "RUNNING" and attempt.state.type != "COMPLETED":
                status = "interrupted"
            else:
                status = shown.state.status
            ends = [call.end_time for call in calls if call.end_time]
            steps.append(
                StepEvent(
                    name,
                    status,
                    max(ends, default=at),
                    try_number=sum(map(_try_count, tries.values())),
                    last_try="maybe" if status == "up_for_retry" else "yes",
                    started_at=min((call.start_time for call in calls if call.start_time), default=None),
                    ended_at=max(ends) if ends and shown.state.is_final else None,
                    error=_task_error(failed),
                    url=f"{self.settings.ui}/runs/flow-run/{segment(shown.state.child)}"
                    if shown.state.child
                    else self._link("runs/task-run", shown),
                    external_id=child.link_to_child if child else "",
                )
            )
        return steps

    # Requests

    def _flow_run(self, run_id: str) -> FlowRun:
        return self.api.get(f"/flow_runs/{segment(run_id)}", FlowRun)

    def _flow_runs(self, **filters: Any) -> dict[str, FlowRun]:
        return {run.id: run for run in self._list("flow_runs", FlowRun, "ID_DESC", flow_runs=filters)}

    def _failed_before_start(self, since: datetime) -> dict[str, FlowRun]:
        """Older servers, such as 3.1, give these runs no start or end. No filter reads a state's time."""
        runs = self._flow_runs(
            state={"type": {"any_": ["FAILED", "CRASHED"]}},
            start_time={"is_null_": True},
            expected_start_time={"after_": (since - MAX_LATENESS).isoformat()},
        )
        return {pk: run for pk, run in runs.items() if (run.state.timestamp or since) >= since}

    def _tasks(self, run: FlowRun, errors: list[VendorError]) -> list[TaskRun] | None:
        """None if they cannot all be read. That must not hold back the run's own failure."""
        unreadable = len(self.unreadable)
        try:
            tasks = list(
                self._list("task_runs", TaskRun, "ID_DESC", task_runs={"flow_run_id": {"any_": [run.id]}})
            )
        except VendorError as error:
            if error.status == 429:
                raise
            errors.append(error)
            return None
        errors.extend(self.unreadable[unreadable:])
        return tasks

    def _parent_task(self, run: FlowRun) -> TaskRun | None:
        if run.parent_task_run_id:
            with suppress(NotFound):
                return self.api.get(f"/task_runs/{segment(run.parent_task_run_id)}", TaskRun)
        return None

    def _ancestors(self, task: TaskRun | None) -> Iterator[FlowRun]:
        """The unfinished runs around this task, innermost first."""
        for _ in range(MAX_ANCESTORS):
            if not (task and task.flow_run_id) or (run := self._flow_run(task.flow_run_id)).state.is_final:
                return
            yield run
            task = self._parent_task(run)

    def _list(self, kind: str, shape: type[R], sort: str, **filters: Any) -> Iterator[R]:
        """Gives no `limit`, because a server refuses one above its own, which is a setting."""
        offset, seen = 0, set[str]()
        for _ in range(MAX_PAGES):
            reply = self.api.send("POST", f"/{kind}/filter", json={"sort": sort, "offset": offset, **filters})
            rows, count = self._read(reply, shape)
            new = [row for row in rows if row.id not in seen]
            yield from new
            if not count or count < self.longest_page:
                return
            if len(rows) > PAGE_OVERLAP and not new:
                break
            seen.update(row.id for row in new)
            self.longest_page, offset = count, offset + count - min(PAGE_OVERLAP, (count - 1) // 2)
        raise VendorError("The listing's pages never end.")

    def _read(self, reply: httpx.Response, shape: type[S]) -> tuple[list[S], int]:
        """The usable entries of a bare JSON list, and the number of all its entries."""
        wrapped = httpx.Response(200, content=b'{"items": %s}' % reply.content, request=reply.request)
        page = self.api.read(wrapped, ListReply[shape])  # type: ignore[valid-type]
        return page.items, len(page.items) + page.unread

    def _link(self, section: str, row: Row) -> str:
        return f"{self.settings.ui}/{section}/{segment(row.id)}"


def _attempts(run: FlowRun, history: list[State]) -> list[Attempt]:
    """Prefect keeps a retried run's id and start time, so only its history of states shows the attempts."""
    if not history:
        ended_at = (run.end_time or run.state.timestamp or datetime.now(UTC)) if run.state.is_final else None
        return [Attempt(0, run.state, run.start_time, ended_at, {max(run.run_count, 1): None})]
    # The history was read later than the run and its tasks.
    known_at = run.state.timestamp or datetime.now(UTC)
    states = sorted(
        (s for s in history if s.timestamp and s.timestamp < known_at), key=lambda s: s.timestamp or known_at
    )
    attempts: list[Attempt] = []
    run_count, is_resuming = 0, False
    for state in (*states, run.state):
        if not attempts or (attempts[-1].ended_at and not state.is_final):
            attempts.append(Attempt(len(attempts), state))
            is_resuming = False
        attempt = attempts[-1]
        # A failure that is later marked as completed has still happened, and proves no recovery.
        if not attempt.state.has_failed:
            attempt.state = state
        if state.is_final:
            attempt.ended_at = attempt.ended_at or state.timestamp or known_at
            attempt.started_at = attempt.started_at or attempt.ended_at
        elif state.type == "PAUSED":
            is_resuming = True
        elif state.type == "RUNNING":
            attempt.started_at = attempt.started_at or state.timestamp
            if not is_resuming:
                run_count += 1
                attempt.tries[run_count] = state.timestamp
            is_resuming = False
    if attempts[-1].tries and run.run_count != run_count:  # Older servers count a resumed run again.
        attempts[-1].tries.setdefault(run.run_count, attempts[-1].tries[run_count])
    return attempts


def _lacks_failed_task(run: FlowRun, tasks: list[TaskRun] | None) -> bool:
    """Whether the task that failed the run may be about to appear."""
    if tasks is None or run.state.type != "FAILED":
        return False
    is_behind = run.state.error.startswith("UnfinishedRun: ") or not all(t.state.is_final for t in tasks)
    if not run.ended_within(SETTLED if is_behind else TASK_WAIT):
        return False
    return not any(task.state.has_failed and task.flow_run_run_count in (0, run.run_count) for task in tasks)


def _try_count(calls: list[TaskRun]) -> int:
    """How often a task was tried in one try of its flow. It must not fall when a further call fails."""
    failed = next((call for call in calls if call.state.has_failed), None)
    return max(failed.run_count if failed else min(call.run_count for call in calls), 1)


def _task_error(failed: list[TaskRun]) -> str:
    """A call that the user has named, such as `copy eu`, is shown with that name."""
    errors = (
        call.state.error if call.name.rpartition("-")[0] == call.task else f"{call.name}: {call.state.error}"
        for call in failed
    )
    lines = list(dict.fromkeys(errors))
    more = [f"… and {len(lines) - MAX_ERRORS_PER_TASK} more"] if len(lines) > MAX_ERRORS_PER_TASK else []
    return "\n".join(lines[:MAX_ERRORS_PER_TASK] + more)


def _run_error(state: State, steps: list[StepEvent]) -> str:
    if state.error.startswith("UnfinishedRun: ") and any(
        step.status in ("failed", "timed_out") for step in steps
    ):
        return ""  # It only says that a task was not run, and would hide the error of the task before it.
    running = [step.source_id for step in steps if step.status == "interrupted"]
    if state.type == "CRASHED" and running:
        return f"{state.error}\nStill running then: {', '.join(running[:MAX_ERRORS_PER_TASK])}"
    return state.error


def _tags(row: Flow | FlowRun, tags: list[str] | None) -> dict[str, Any]:
    """Arguments for a `JobEvent`. Prefect has no owners, so they come from tags such as `owner:sales`."""
    if tags is None:
        return {}
    pairs = (re.split("[:=]", tag, maxsplit=1) for tag in tags)
    owners = [pair[1].strip() for pair in pairs if len(pair) == 2 and pair[0].strip().lower() == "owner"]
    return {**row.tag_fields(tags, "tags"), "owner": None if row.lacks("tags") else ", ".join(owners)}
