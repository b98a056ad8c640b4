"""How much of what a user sees is watched: jobs for failures, jobs for lateness, and tables."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from datetime import datetime
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar

from django.db.models import Count, Exists, F, Max, OuterRef, Q, QuerySet
from django.utils import timezone

from access.config_cache import cached_config
from access.gate import may, sees_all, visible
from access.models import AnyUser
from jobs.conditions import Condition
from jobs.models import Integration, Job, Sla
from jobs.timing.listing import learning_jobs
from lineage.models import Table, Warehouse
from monitors.kinds.job.coverage import covered, covered_for_user
from monitors.kinds.job.offer import monitors_lacking_conditions
from monitors.models import Monitor, ResultState, ScheduledRule, TableResult
from monitors.warnings import is_large_installation

T = TypeVar("T")

# On a large site, the counts read every job and table, so they are kept for some minutes.
MAX_TABLES_COUNTED_LIVE = 5000
COUNTS_KEPT_SECONDS = 300


class JobCounts(NamedTuple):
    total: int
    watched: int
    timed: int  # watched for lateness too
    learning: int  # watched for lateness, but with too few runs to know when they are due
    untimed_monitors: list[dict[str, object]]
    counted_at: datetime


class TableCounts(NamedTuple):
    total: int
    watched: int
    learning: int
    learning_until: datetime | None
    unplaced: int  # named by jobs, and in no warehouse
    counted_at: datetime


@dataclass
class Coverage:
    jobs: JobCounts
    tables: TableCounts
    has_unlisted_warehouse: bool  # it has no monitor, and its tables are not known yet
    has_warehouse: bool

    @property
    def table_total(self) -> int:
        """Until there is a warehouse, the tables that jobs name are the ones to watch."""
        return self.tables.total if self.has_warehouse else self.tables.unplaced

    @property
    def total(self) -> int:
        return self.jobs.total + self.table_total

    @property
    def percent(self) -> int:
        """The mean of the three shares, so that thousands of tables do not hide the jobs.

        It is rounded down, so that one unwatched job among thousands is not 100%.
        """
        parts = [
            (self.jobs.watched, self.jobs.total),
            (self.jobs.timed, self.jobs.total),
            (self.tables.watched, self.table_total),
        ]
        shares = [Fraction(watched, total) for watched, total in parts if total]
        return 100 * sum(shares) // (len(shares) or 1)

    @property
    def counted_at(self) -> datetime:
        return min(self.jobs.counted_at, self.tables.counted_at)

    @property
    def is_old(self) -> bool:
        return (timezone.now() - self.counted_at).total_seconds() >= 60

    @property
    def jobs_unwatched(self) -> int:
        return self.jobs.total - self.jobs.watched

    @property
    def jobs_untimed(self) -> int:
        return self.jobs.watched - self.jobs.timed

    @property
    def tables_unwatched(self) -> int:
        return self.table_total - self.tables.watched

    @property
    def learning(self) -> int:
        return self.jobs.learning + self.tables.learning

    @property
    def has_gap(self) -> bool:
        return bool(
            self.jobs_unwatched or self.jobs_untimed or self.tables_unwatched or self.has_unlisted_warehouse
        )


def measure_coverage(user: AnyUser) -> Coverage:
    if is_large_installation() or Table.objects.all()[MAX_TABLES_COUNTED_LIVE:].exists():
        jobs, tables = (
            _kept(_count_jobs, user, Job.objects.count()),
            _kept(_count_tables, user, _table_news()),
        )
    else:
        jobs, tables = _count_jobs(user), _count_tables(user)
    warehouses = visible(user, Warehouse)
    unlisted = warehouses.filter(
        ~Exists(Table.objects.filter(warehouse=OuterRef("pk"))), ~_has_table_monitor()
    )
    return Coverage(jobs, tables, unlisted.exists(), warehouses.exists())


def needs_monitor(user: AnyUser, connection: Integration | Warehouse) -> bool:
    """Whether to offer a monitor for all of it. Exclusions from such a monitor are left as a choice."""
    enabled = visible(user, Monitor).filter(status=Monitor.Status.ENABLED)
    if isinstance(connection, Integration):
        own, rows = enabled.filter(integration=connection), visible(user, Job).filter(integration=connection)
        if own.filter(selection__all_jobs=True).exists():
            return False
        return not own.exists() or rows.filter(~covered_for_user(user), is_active=True).exists()
    return not enabled.filter(type="table", rule__warehouse=connection).exists()


def unwatched_connections(user: AnyUser, most: int) -> list[Integration | Warehouse]:
    """The integrations with no enabled monitor, and the warehouses with no enabled table monitor."""
    monitors = Monitor.objects.filter(integration=OuterRef("pk"), status=Monitor.Status.ENABLED)
    integrations = visible(user, Integration).filter(~Exists(monitors)).only("name").order_by("name")
    warehouses = visible(user, Warehouse).filter(~_has_table_monitor()).only("name").order_by("name")
    found: list[Integration | Warehouse] = [*warehouses[:most], *integrations[:most]]
    return found[:most]


def watchable_tables(tables: QuerySet[Table]) -> QuerySet[Table]:
    """A partition is watched through its parent table."""
    return tables.filter(is_reported=True, dropped_at=None).exclude(type="partition")


def enabled_results(user: AnyUser) -> QuerySet[TableResult]:
    """The results of the enabled monitors that the user sees. Read only those of tables that they see.

    `visible` would check each result's table again, which takes a second for 100,000 tables.
    """
    rules = visible(user, Monitor).filter(status=Monitor.Status.ENABLED).values("rule")
    results = TableResult.objects.all() if may(user, "view", TableResult) else visible(user, TableResult)
    return results.filter(rule__in=rules)


def _has_table_monitor() -> Exists:
    enabled = Monitor.objects.filter(type="table", status=Monitor.Status.ENABLED)
    return Exists(enabled.filter(rule__warehouse=OuterRef("pk")))


def _watched_for_lateness(user: AnyUser) -> Q | None:
    """Selects the jobs that alert when they do not run. None if that is every job that has a monitor."""
    monitors = visible(user, Monitor).filter(status=Monitor.Status.ENABLED).exclude(integration=None)
    rows = [(str(pk), str(conditions)) for pk, conditions in monitors.values_list("pk", "conditions")]
    late, sla = (
        {pk for pk, names in rows if name in names} for name in (Condition.JOB_LATE, Condition.SLA_MISS)
    )
    if len(late) == len(rows):
        return None
    scheduled = Sla.objects.exclude(cron="", interval_minutes=None).values("job")
    return covered(late) | Q(pk__in=scheduled) & covered(sla)


def _kept(count: Callable[[AnyUser], T], user: AnyUser, news: Hashable) -> T:
    """Counts again after a few minutes, after any edit, and when `news` has changed."""
    sees_everything = all(sees_all(user, model) for model in (Job, Table, TableResult, Monitor))
    kept, key = _kept_counts(), (count, None if sees_everything else user.pk)
    version = time.time() // COUNTS_KEPT_SECONDS, news
    if key not in kept or kept[key][0] != version:
        kept[key] = version, count(user)
    return kept[key][1]


@cached_config
def _kept_counts() -> dict[Hashable, tuple[Hashable, Any]]:
    return {}


def _table_news() -> Hashable:
    """Changes when a table is added, and when a new or edited monitor has run."""
    has_not_run = Q(last_run_at=None) | Q(last_run_at__lt=F("monitor__updated_at"))
    newest_table = Table.objects.order_by("-pk").values_list("pk", flat=True).first()
    return newest_table, ScheduledRule.objects.filter(has_not_run).count()


def _count_jobs(user: AnyUser) -> JobCounts:
    jobs = visible(user, Job).filter(is_active=True)
    watched, on_time = jobs.filter(covered_for_user(user)), _watched_for_lateness(user)
    timed, watched_count = watched if on_time is None else jobs.filter(on_time), watched.count()
    return JobCounts(
        jobs.count(),
        watched_count,
        watched_count if on_time is None else timed.count(),
        learning_jobs(timed).count(),
        monitors_lacking_conditions(visible(user, Monitor)),
        timezone.now(),
    )


def _count_tables(user: AnyUser) -> TableCounts:
    tables, results = visible(user, Table), enabled_results(user)
    watchable = watchable_tables(tables)
    training = results.filter(state=ResultState.TRAINING)
    learning = (training if sees_all(user, Table) else training.filter(table__in=watchable)).aggregate(
        tables=Count("table", distinct=True), until=Max("trains_until")
    )
    return TableCounts(
        watchable.count(),
        watchable.filter(Exists(results.filter(table=OuterRef("pk")))).count(),
        learning["tables"],
        learning["until"],
        tables.filter(warehouse=None).count(),
        timezone.now(),
    )
