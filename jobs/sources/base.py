"""The base classes of a source type, and the traits in which one type differs from the others.

A source talks to its vendor, and never to Tocsin's database. Other code reads `integration.traits`, and does
not ask which vendor it is dealing with.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from hashlib import blake2b
from typing import Annotated, Any, ClassVar, Generic, TypeVar

from pydantic import Field

from jobs.conditions import COMMON_CONDITIONS, Condition
from jobs.events import JobEvent, RunEvent, SourceEvent, StepEvent
from jobs.formats.base import Payload, Shape, shortened
from jobs.formats.dbt.schema import Manifest
from jobs.formats.push import JobAsset, PushedRun
from jobs.sources.webhooks import Unverified, Webhook
from jobs.vendors.api import NotFound, VendorApi, VendorError
from jobs.vendors.connection import Connection
from jobs.vendors.privileges import Privilege, Probe, Withheld

C = TypeVar("C", bound=Connection)
T = TypeVar("T")
# What a fetch request asks for, such as one run. Each source chooses its own keys.
FetchTarget = dict[str, str]
EVERYTHING: FetchTarget = {}  # asks for a whole collection
# Once requests that failed have taken this long, the whole source is treated as down.
MAX_SECONDS_LOST = 60


@dataclass(frozen=True, kw_only=True)
class Traits:
    """The defaults describe a scheduler whose jobs consist of tasks, and which has an API and a webhook."""

    # Failures and recovery

    run_condition: Condition = Condition.JOB_FAILURE
    step_condition: Condition = Condition.TASK_FAILURE
    # Replaces `step_condition` for some values of `StepEvent.kind`, such as tests.
    conditions_by_step_kind: Mapping[str, Condition] = field(default_factory=dict)
    # For a step with the status `warn`. Without this, such a step is not a failure.
    warning_condition: Condition | None = None
    # Those that the source sends as a `ProblemEvent`.
    problem_conditions: tuple[Condition, ...] = ()
    # A run that failed only because a step failed is not a failure of its own.
    steps_explain_failed_runs: bool = False
    # A task that a successful run skipped was left out on purpose, by a branch, so its failure is over.
    skipping_recovers: bool = True

    # Attempts and schedules

    # Events name their attempt by its start time. One that cannot do so has `UNKNOWN_ATTEMPT`.
    names_attempts_by_start: bool = False
    # Given a failed try that may be retried, returns what to fetch from the source to find out.
    last_try_target: Callable[[RunEvent, StepEvent], FetchTarget] | None = None
    cron_dialect: str = ""  # see `Schedule.dialect`

    # Monitors

    # A job reference `{name, group}` also means the task `name` of the job `group`.
    has_task_refs: bool = False
    # Monitors may select jobs by project, and filter failures by table.
    has_projects_and_tables: bool = False
    # Old jobs stay active, so the job picker offers only those that ran recently.
    offers_only_recent_jobs: bool = False
    # A job is identified by its name, so a rename makes a new job. Monitors that picked the old one warn.
    rename_makes_new_job: bool = False

    # Intake

    # Some intake URLs accept only the integrations of one family, such as `dbt`.
    family: str = ""
    # Pushes carry whole runs, so the integration works without a connection.
    pushes_runs: bool = False
    # False if the jobs themselves send events, so that there is no webhook to set up.
    has_webhook: bool = True

    # Re-run

    # What `Source.rerun` does, such as `Clears the run's failed tasks.` Empty if the source cannot re-run.
    rerun_effect: str = ""
    # What the connection's account needs for it, such as `The user needs the User role.`
    rerun_needs: str = ""
    # Given a job's `source_id` and a run's trigger, says whether the source could ever start that run again.
    can_rerun: Callable[[str, str], bool] = field(default=lambda job, trigger: True)

    # Pages

    summary: str = "Its API and a webhook"  # how its runs reach Tocsin
    connection_advice: str = ""  # shown above the connection's fields
    steps_label: str = "Tasks"
    # Its monitors show a warning when it has pushed nothing for a week.
    warns_when_silent: bool = True

    @property
    def conditions(self) -> list[Condition]:
        """The conditions that a monitor on this type of source can choose."""
        possible = {self.run_condition, self.step_condition, self.warning_condition, *COMMON_CONDITIONS}
        possible.update(self.conditions_by_step_kind.values(), self.problem_conditions)
        return [condition for condition in Condition if condition in possible]

    def condition_of_step(self, kind: str) -> Condition:
        return self.conditions_by_step_kind.get(kind, self.step_condition)


class BuiltTable(Shape):
    """A table, and those that it is built from. Names are written like `StepEvent.table`."""

    name: str
    sources: list[str] = []
    task: str = ""  # the job's task that builds it; empty if the job only knows of the table
    owners: list[str] = []


class EventList(Payload):
    """One inbox entry of events that Tocsin produces itself: by collection, or when a deadline passes."""

    items: list[Annotated[SourceEvent, Field(discriminator="type")]]
    manifest: Manifest | None = None  # for lineage, if `items` is one dbt run
    pushed: PushedRun | JobAsset | None = None  # for lineage, if `items` came from one such body
    tables: list[BuiltTable] | None = None  # for lineage, if `items` is one job or one run

    def translate(self) -> list[SourceEvent]:
        return self.items


Collected = SourceEvent | EventList


class NotReady(Exception):
    """The source's API does not show the fetch request's target yet. Tocsin will ask again."""


class RerunRefused(Exception):
    """The run cannot be re-run, and nothing was started. The message says why, in a sentence for users."""


@dataclass(frozen=True)
class RerunStarted:
    summary: str  # a sentence for the alert's timeline, such as `Airflow cleared 2 tasks.`
    url: str = ""  # the new run's page, if the source made a new run


@dataclass
class Window:
    """One collection. It covers the runs that ended at `since` or later, and those still running."""

    since: datetime
    until: datetime
    history_until: datetime | None = None  # set during the first collection
    memory: dict[str, Any] = field(default_factory=dict)  # whatever the source needs in its next collection
    seen_before: frozenset[str] = frozenset()
    seen: set[str] = field(default_factory=set)
    read_errors: list[VendorError] = field(default_factory=list)
    seconds_lost: float = 0

    def is_history(self, moment: datetime | None) -> bool:
        return bool(moment and self.history_until and moment < self.history_until)

    def unseen(self, items: Iterable[T], key: Callable[[T], object] = repr) -> Iterator[T]:
        """Skips items that were collected before. An item counts as seen once it was read without errors."""
        for item in items:
            digest = blake2b(str(key(item)).encode(errors="replace"), digest_size=8).hexdigest()
            error_count = len(self.read_errors)
            if digest not in self.seen_before and digest not in self.seen:
                yield item
            if len(self.read_errors) == error_count:
                self.seen.add(digest)

    @contextmanager
    def isolate_errors(self) -> Iterator[None]:
        """Wrap the reading of one job or run in this, so that its error does not hide the following ones.

        The collection still fails at its end, so the next one reads this item again.
        """
        started = time.monotonic()
        try:
            yield
        except NotFound:
            pass  # It was deleted after it was listed.
        except VendorError as error:
            self.read_errors.append(error)
            self.seconds_lost += time.monotonic() - started
            if error.status == 429 or self.seconds_lost > MAX_SECONDS_LOST:
                raise


def subset_name(prefix: str, tasks: Iterable[str]) -> str:
    """A `RunEvent.subset` such as `without export, load`."""
    return shortened(f"{prefix} {', '.join(sorted(tasks))}", 200)


class SourceType:
    """A type of integration. One that only pushes needs nothing more than this."""

    name: ClassVar[str]  # its value in `IntegrationType`
    traits: ClassVar[Traits] = Traits()


class Source(SourceType, Generic[C]):
    """A type of integration that Tocsin can connect to and collect from."""

    connection: type[C]
    every_minutes: ClassVar[int] = 60  # between collections, unless the integration sets its own
    # True if reading runs costs money. A scheduled collection then asks `is_idle` first.
    is_billed: ClassVar[bool] = False
    # What `jobs` needs. "Test connection" names it if the listing is refused.
    listing_privilege: ClassVar[Privilege | None] = None
    # True if the vendor leaves out the jobs that the account may not see, and gives no error.
    hides_jobs: ClassVar[bool] = False

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings: C = self.connection.model_validate(settings)

    @cached_property
    def api(self) -> VendorApi:
        return self.connect()

    def connect(self) -> VendorApi:
        raise NotImplementedError

    @property
    def unreadable(self) -> list[VendorError]:
        """An error for each listing so far that had an unreadable entry."""
        return self.api.read_errors

    @cached_property
    def lacking(self) -> set[Privilege]:
        """Add a privilege here when a read is refused, empty or masked, but the collection can go on.

        The integration's page then names it, until `probes` finds that it was granted.
        """
        return set()

    @property
    def empty_listing(self) -> str:
        """What to tell an admin if `jobs` found none. Empty if that proves that there are none."""
        if not (self.hides_jobs and self.listing_privilege):
            return ""
        return f"If the source has jobs, the account lacks {self.listing_privilege.name}."

    @contextmanager
    def isolate_denial(self, privilege: Privilege) -> Iterator[None]:
        """Wrap the listing of one part of the source in this, so that a forbidden part hides no other.

        The collection still fails at its end, and no job becomes inactive.
        """
        try:
            yield
        except VendorError as error:
            if not error.is_denial:
                raise
            self.unreadable.append(Withheld(privilege.missing(error)))

    def explain(self, error: VendorError) -> str:
        """The message for an error that `jobs` raised."""
        return self.listing_privilege.explain(error) if self.listing_privilege else str(error)

    def probes(self) -> Iterator[Probe]:
        """One for each privilege that Tocsin needs beyond `listing_privilege`. Called after `jobs`."""
        return iter(())

    def rerun_probes(self) -> list[Probe]:
        """For what Re-run needs. Empty if the vendor cannot try that without starting a run."""
        return []

    def jobs(self) -> Iterator[JobEvent]:
        """Every job. Raises a `VendorError` if the listing fails."""
        raise NotImplementedError

    def cannot_list(self, group: str) -> bool:
        """Whether the jobs of this group are missing from `jobs` for now, and so must stay active."""
        return False

    def runs(self, window: Window) -> Iterator[Collected]:
        """The events of the window's runs. Called after `jobs` has been read to its end."""
        raise NotImplementedError

    def is_idle(self, window: Window) -> bool:
        """Whether no job can have run since the runs were last read. Finding that out must be free."""
        return False

    def health_problem(self) -> str:
        """Why the source cannot run its jobs although its API answers, such as a stopped scheduler."""
        return ""

    @property
    def signs_webhooks(self) -> bool:
        """Whether the vendor signs its webhooks, so that they need no token."""
        return False

    def verify(self, webhook: Webhook) -> dict[str, Any]:
        """Raises `Unverified`. For a handshake it returns the reply to send, and nothing is fetched."""
        if not webhook.has_token:
            raise Unverified("The token is missing or wrong.")
        return {}

    def fetch_targets(self, body: bytes) -> list[FetchTarget]:
        """What to fetch for a verified webhook. If this raises a `ValueError`, everything is collected."""
        return [EVERYTHING]

    def fetch(self, target: FetchTarget) -> Iterator[Collected]:
        """The events for one target. It may raise `NotReady`, even after yielding some."""
        raise NotImplementedError

    def rerun(self, job: str, run: str) -> RerunStarted:
        """Runs the failed part of one run again. The arguments are the source's own ids.

        Only called if the traits have a `rerun_effect`. Read the run first, and raise `RerunRefused` if
        nothing in it has failed, or if it is being retried already. Then start it with one call of
        `api.post_once`, which never repeats a request, and let its `Unconfirmed` pass. Any other
        `VendorError` must mean that nothing was started.
        """
        raise NotImplementedError
