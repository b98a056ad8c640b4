"""Finds where failures are in the lineage graph, and which failing jobs and tables are related to them.

The drain and the backtest both load a `FailureGraph`, and then call `link_causes` for each batch.
`alerts.engine.linking` then decides which failures are causes.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from uuid import UUID

from django.db.models import Exists, OuterRef, Q
from django.utils import timezone

from alerts.engine.grouping import IncomingFailure, OriginEvent
from alerts.engine.open_alerts import OpenAlerts
from alerts.engine.root_cause import UNRELATED, Related, name_of, origin_in
from alerts.models import Alert, AlertOrigin, Failure
from common.chunks import in_chunks
from common.db.bulk import fetch_by_id
from jobs.collection import new_fetch_request, save_fetch_requests
from jobs.conditions import CHECK_CONDITIONS, WARNING, Condition, severity
from jobs.models import Job, SourceState
from jobs.parents import Parent, last_try_starts, parents_of, related_jobs, usual_starters
from jobs.sources.base import EVERYTHING
from lineage.graph.traversal import MAX_EDGES, Direction, GraphReader, id_list, job_nodes, node_limit
from lineage.models import Edge, Node, SchemaChange
from lineage.names import TableName
from monitors.kinds.table import freshness, schema

# A failure is linked to at most this many causes and this many effects, the nearest first.
MAX_RELATED: dict[Direction, int] = {"upstream": 20, "downstream": 1000}
# A failure is compared with this many late jobs, to find those that its job starts.
MAX_LATE_JOBS = 1000
# The nodes that one batch's walks may visit in each direction, all together.
NODE_BUDGET = 200_000
# A cause that is reported after its effect explains it only while the effect's alert is this new.
LATE_CAUSE_WINDOW = timedelta(hours=24)
# The same for an effect that is a job's own failure, which more often has another cause.
LATE_CAUSE_WINDOW_FOR_JOBS = timedelta(hours=1)
# A table's failure is dated when Tocsin measured it, which may be this many seconds before its cause is seen.
MAX_SECONDS_BEFORE_CAUSE = 3600
# A flood of alerts must not use up a source's rate limit.
MIN_FETCH_INTERVAL = timedelta(minutes=1)

_LATENESS = {Condition.JOB_LATE.value, Condition.SLA_MISS.value}
# With a table's breach, these are the failures that follow from a problem upstream.
_SYMPTOMS = CHECK_CONDITIONS | _LATENESS
_ABOUT_A_NAME = re.compile(r"column|field|identifier|name|relation|table|object", re.IGNORECASE)
_OPPOSITE: dict[Direction, Direction] = {"upstream": "downstream", "downstream": "upstream"}


def is_symptom(failure: Failure) -> bool:
    """Whether a failure upstream explains it under any grouping. Other failures need `root_cause`."""
    return not failure.job_id or failure.condition in _SYMPTOMS


class FailureNodes:
    """A failure that names tables, such as a dbt node's, is at those tables. Any other is at its job."""

    def __init__(self, failures: Iterable[Failure], graph: GraphReader) -> None:
        texts = {text for failure in failures for text in _table_names(failure)}
        names = {text: TableName.parse(text) for text in texts}
        nodes = graph.table_nodes(names.values())
        self._nodes = {text: nodes[name] for text, name in names.items()}

    def of(self, failure: Failure, direction: Direction) -> tuple[int, ...]:
        """Returns the nodes from which a walk in the given direction starts."""
        if failure.measured_table_id:
            return (Node.id_for_table(failure.measured_table_id),)
        if not failure.job_id:
            return ()
        tables = tuple(self._nodes[text] for text in _table_names(failure))
        return tables or job_nodes(failure.job_id, direction)

    def of_all(self, failures: Iterable[Failure], direction: Direction) -> tuple[int, ...]:
        return tuple(dict.fromkeys(node for failure in failures for node in self.of(failure, direction)))


def load_serious_failures(alerts: Iterable[Alert]) -> list[tuple[Alert, Failure]]:
    """Returns the latest failure of each subject that has not recovered. Warnings are left out."""
    pairs = dict.fromkeys(
        (alert, UUID(active.failure_id))
        for alert in alerts
        for monitor in alert.state.monitors.values()
        for active in monitor.failures.values()
        if active.severity > WARNING
    )
    failures = fetch_by_id(Failure, {pk for _, pk in pairs})
    return [(alert, failures[pk]) for alert, pk in pairs if pk in failures]


def find_failures_at(nodes: Collection[int], graph: GraphReader) -> dict[int, list[tuple[Alert, Failure]]]:
    """Returns the open alerts' serious failures, by node.

    A dbt node's failure is found only if the node of its job is also among `nodes`.
    """
    rows = Node.objects.filter(pk__in=id_list(nodes))
    # A union, because with OR PostgreSQL reads every alert that has ever existed.
    by_job, by_table = (
        AlertOrigin.objects.filter(**{f"{field}__in": rows.values(field)}).values("alert")
        for field in ("job", "table")
    )
    alerts = Alert.objects.filter(pk__in=by_job.union(by_table, all=True), closed_at=None)
    failing = load_serious_failures(alerts)
    failure_nodes = FailureNodes([failure for _, failure in failing], graph)
    found: dict[int, list[tuple[Alert, Failure]]] = {}
    for alert, failure in failing:
        for node in failure_nodes.of(failure, "downstream"):
            found.setdefault(node, []).append((alert, failure))
    return found


class FailureGraph:
    """The lineage and the parent runs around some failures. The constructor makes all the queries."""

    def __init__(
        self,
        reader: GraphReader,
        new: Sequence[Failure],
        active: Sequence[Failure] = (),
        recent: Sequence[Failure] = (),
        node_budget: int = NODE_BUDGET,
        only_symptoms: bool = False,
    ) -> None:
        """`new` will be linked. Their causes are sought in `new` and `active`, their effects in `recent`.

        Pass `only_symptoms` if no `root_cause` monitor is involved, to save most of the walks.
        """
        self.failures = {str(failure.id): failure for failure in (*active, *new)}
        self.parents: dict[UUID | None, Parent] = {}  # by run id
        self.parent_and_child_jobs: dict[str, set[str]] = defaultdict(set)
        self._load_parents()
        self.last_tries = last_try_starts(self.parents.values())
        # A job that another job starts is late when that one stops, whatever the lineage says.
        starters = usual_starters(_late_job_ids(self.failures.values()))
        self.starters = {str(job_id): str(starter) for job_id, starter in starters.items()}
        self._origins_at: dict[Direction, dict[int, dict[str, None]]] = {}
        self._walks: dict[tuple[Direction, tuple[int, ...]], list[int]] = {}
        self._changed_names: dict[UUID | None, set[str]] = defaultdict(set)  # by table id
        if not reader.is_empty:
            self._load_schema_changes()
            self.nodes = FailureNodes(self.failures.values(), reader)
            serious, effects = _serious(new), new
            if only_symptoms and not self._changed_names:
                effects, recent = list(filter(is_symptom, new)), list(filter(is_symptom, recent))
            self._walk(reader, "upstream", effects, [*active, *serious], node_budget)
            self._walk(reader, "downstream", serious, recent, node_budget)

    def nearby(self, failure: Failure, direction: Direction) -> Iterator[tuple[int, str]]:
        """Yields the other origins that have failed in a direction, each with its node, nearest first."""
        if direction in self._origins_at:
            for node in self._walks.get((direction, self.nodes.of(failure, direction)), ()):
                for origin in self._origins_at[direction][node]:
                    if origin != failure.origin:
                        yield node, origin

    def names_change(self, effect: Failure, cause: Failure) -> bool:
        """Whether the cause is a schema change, and the effect's error names what has changed."""
        names = (
            self._changed_names.get(cause.measured_table_id) if cause.condition == schema.CONDITION else None
        )
        if not (names and _ABOUT_A_NAME.search(effect.error)):
            return False
        return any(
            re.search(rf"(?<!\w){re.escape(name)}(?!\w)", effect.error, re.IGNORECASE) for name in names
        )

    def _load_schema_changes(self) -> None:
        changed = [own for own in self.failures.values() if own.condition == schema.CONDITION]
        if not changed:
            return
        kinds = SchemaChange.Kind
        changes = SchemaChange.objects.filter(
            kind__in=[kinds.DROPPED, kinds.RETYPED, kinds.TABLE_DROPPED],
            at__gte=min(own.occurred_at for own in changed) - LATE_CAUSE_WINDOW,
        )
        for table_ids in in_chunks({own.measured_table_id for own in changed}):
            for table_id, column, table in changes.filter(table__in=table_ids).values_list(
                "table", "column", "table__name"
            ):
                self._changed_names[table_id].add(column or table)

    def _load_parents(self) -> None:
        job_of_run = {failure.run_id: failure.origin for failure in self.failures.values() if failure.run_id}
        job_ids = {failure.job_id for failure in self.failures.values() if failure.job_id}
        for run_ids in in_chunks(job_of_run, 10_000):
            for run_id, parent in parents_of(run_ids, among=job_ids).items():
                self.parents[run_id] = parent
                self.parent_and_child_jobs[job_of_run[run_id]].add(str(parent.job_id))
                self.parent_and_child_jobs[str(parent.job_id)].add(job_of_run[run_id])

    def _walk(
        self,
        reader: GraphReader,
        direction: Direction,
        failures: Sequence[Failure],
        candidates: Sequence[Failure],
        node_budget: int,
    ) -> None:
        if not (failures and candidates):
            return
        origins_at = self._origins_at[direction] = defaultdict(dict)
        for candidate in candidates:
            for node in self.nodes.of(candidate, _OPPOSITE[direction]):
                origins_at[node][candidate.origin] = None
        all_starts = dict.fromkeys(self.nodes.of(failure, direction) for failure in failures)
        region = reader.region([node for starts in all_starts for node in starts], direction)
        limit = node_limit(node_budget, len(all_starts))
        for starts in all_starts:
            self._walks[direction, starts] = [n for n in region.around(starts, limit) if n in origins_at]


def matched_failures(events: Iterable[OriginEvent]) -> list[IncomingFailure]:
    return [incoming for event in events for incoming in event.failures if incoming.policies]


def groups_by_cause(incoming: IncomingFailure) -> bool:
    return any(policy.grouping.mode == "root_cause" for policy in incoming.policies)


def may_have_cause(incoming: IncomingFailure) -> bool:
    """Whether its causes are sought upstream in any case."""
    return is_symptom(incoming.failure) or groups_by_cause(incoming)


def find_nearby_origins(failures: Sequence[Failure], reader: GraphReader) -> tuple[set[UUID], set[UUID]]:
    """Returns the ids of the jobs, and of the tables, whose alerts these failures might join."""
    in_open_alert = Exists(AlertOrigin.objects.filter(job=OuterRef("pk"), alert__closed_at=None))
    run_ids = {failure.run_id for failure in failures if failure.run_id}
    job_ids = {failure.job_id for failure in failures if failure.job_id}
    job_ids |= related_jobs(run_ids, Job.objects.filter(in_open_alert))
    late = Failure.objects.filter(alert_links__alert__is_linkable=True, condition__in=_LATENESS)
    late_ids = _late_job_ids(failures).union(late.values_list("job", flat=True).distinct()[:MAX_LATE_JOBS])
    job_ids.update(*[pair for pair in usual_starters(late_ids).items() if not job_ids.isdisjoint(pair)])
    table_ids = {failure.measured_table_id for failure in failures if failure.measured_table_id}
    if not reader.is_empty:
        failure_nodes, nodes = FailureNodes(failures, reader), set[int]()
        for direction in _OPPOSITE:
            starts = failure_nodes.of_all(failures, direction)
            nodes.update(reader.region(starts, direction).around(starts, MAX_EDGES))
        # A job that fails at a node has reported an edge there.
        edges = Edge.objects.filter(Q(source__in=id_list(nodes)) | Q(target__in=id_list(nodes)))
        job_ids.update(edges.exclude(job=None).values_list("job", flat=True).distinct(), reader.unstored_jobs)
        tables = Node.objects.filter(pk__in=id_list(nodes)).exclude(table=None)
        table_ids.update(tables.values_list("table", flat=True))
    return job_ids, table_ids


def load_failure_graph(
    incoming: Sequence[IncomingFailure], alerts: Collection[Alert], reader: GraphReader, now: datetime
) -> FailureGraph | None:
    """For one live batch. Returns None if there is nothing to link, as when only one origin is failing."""
    new = [item.failure for item in incoming]
    if len({failure.origin for failure in new}.union(*(alert.state.origins for alert in alerts))) < 2:
        return None
    pairs = load_serious_failures(alerts)
    active = [failure for _, failure in pairs]
    if len({failure.origin for failure in (*new, *active)}) < 2:
        return None
    recent = [failure for alert, failure in pairs if alert.opened_at > now - LATE_CAUSE_WINDOW]
    by_cause = any(map(groups_by_cause, incoming)) or any(alert.mode == "root_cause" for alert in alerts)
    return FailureGraph(reader, new, active, recent, only_symptoms=not by_cause)


def link_causes(
    events: Sequence[OriginEvent], open_alerts: OpenAlerts, graph: FailureGraph
) -> Sequence[OriginEvent]:
    """Sets `related` on a batch's failures, and returns the events with causes first."""
    if not (incoming := matched_failures(events)):
        return events
    search = _RelatedSearch([item.failure for item in incoming], open_alerts, graph, events[0].at)
    causes: dict[str, set[str]] = defaultdict(set)
    for item in incoming:
        related = item.related = search.find(item.failure)
        upstream = related.all_upstream if groups_by_cause(item) else related.upstream
        causes[item.failure.origin].update(map(origin_in, related.children | upstream))
    if not any(causes.values()):
        return events
    # The sorts are stable, so the events of one origin keep their order.
    ranks = _rank_causes_first(causes)
    for event in events:
        if len(event.failures) > 1:
            event.failures = sorted(event.failures, key=lambda item: ranks.get(item.failure.origin, -1))
    return sorted(events, key=lambda event: ranks.get(event.origin, -1))


def fetch_upstream_sources(failures: Sequence[Failure], reader: GraphReader) -> None:
    """Collects now from the sources upstream of the failures that opened an alert.

    The cause may be waiting for the next collection. Until it arrives, each of its effects opens an alert.
    """
    opening = [failure for failure in failures if failure.verdict == "opened"]
    if not opening or reader.is_empty:
        return
    starts = FailureNodes(opening, reader).of_all(opening, "upstream")
    upstream = reader.region(starts, "upstream").around(starts, MAX_EDGES)[len(starts) :]
    sources = SourceState.objects.filter(
        integration__in=Node.objects.filter(pk__in=id_list(upstream)).values("job__integration"),
        every_minutes__isnull=False,
        problem="",
        tried_at__lt=timezone.now() - MIN_FETCH_INTERVAL,
    )
    integration_ids = sources.values_list("integration", flat=True)
    save_fetch_requests([new_fetch_request(pk, EVERYTHING) for pk in integration_ids])


class _RelatedSearch:
    """Searches the graph for what is failing now: in an open alert, or in the same batch."""

    def __init__(
        self, new: Sequence[Failure], open_alerts: OpenAlerts, graph: FailureGraph, now: datetime
    ) -> None:
        self.open_alerts, self.graph, self.now = open_alerts, graph, now
        self.opened_at: dict[int, datetime] = {}  # of an active failure's alert, by the failure's `id()`
        self.new: dict[str, list[Failure]] = defaultdict(list)
        for failure in _serious(new):
            self.new[failure.origin].append(failure)
        self.at_node: dict[tuple[str, Direction], dict[int, list[Failure]]] = {}
        self.started_by: dict[str, list[str]] = defaultdict(list)
        for origin, starter in graph.starters.items():
            self.started_by[starter].append(origin)
        # Twice, to go from a job to its parent, and from there to the parent's other children.
        jobs = {failure.origin for failure in new}
        for _ in range(2):
            jobs.update(*[graph.parent_and_child_jobs.get(job, ()) for job in jobs])
        in_family = [job for job in jobs if job in graph.parent_and_child_jobs]
        self.runs = _ParentRuns([f for job in in_family for f in self._failing(job)], graph)

    def find(self, failure: Failure) -> Related:
        related = self.runs.find_related(failure)
        causes = {
            name: own for name, own in self._nearest(failure, "upstream") if own.origin != related.parent
        }
        effects = dict(self._nearest(failure, "downstream")) if _serious([failure]) else {}
        if failure.condition in _LATENESS and (starter := self.graph.starters.get(failure.origin)):
            causes.update(
                (_name_as_cause(own), own) for own in self._failing(starter)[: MAX_RELATED["upstream"]]
            )
        if _serious([failure]):
            effects |= {name_of(own.origin, own.subject): own for own in self._late_children(failure)}
        if not (causes or effects):
            return related
        return replace(
            related,
            name=_name_as_cause(failure),
            upstream=frozenset(name for name, cause in causes.items() if self._follows(failure, cause)),
            downstream=frozenset(name for name, effect in effects.items() if self._follows(effect, failure)),
            all_upstream=frozenset(causes),
            all_downstream=frozenset(effects),
        )

    def _nearest(self, failure: Failure, direction: Direction) -> Iterator[tuple[str, Failure]]:
        """Yields the nearest failures that may be its causes, or its effects, each with its name."""
        is_upstream, names = direction == "upstream", set()
        for node, origin in self.graph.nearby(failure, direction):
            for other in self._by_node(origin, direction).get(node, ()):
                cause, effect = (other, failure) if is_upstream else (failure, other)
                if self._may_explain(cause, effect) and (is_upstream or self._came_first(cause, effect)):
                    name = _name_as_cause(other) if is_upstream else name_of(origin, other.subject)
                    names.add(name)
                    yield name, other
                    if len(names) == MAX_RELATED[direction]:
                        return

    def _late_children(self, failure: Failure) -> Iterator[Failure]:
        for origin in self.started_by.get(failure.origin, ()):
            for own in self._active(origin):
                if own.condition in _LATENESS and self._came_first(failure, own):
                    yield own

    def _may_explain(self, cause: Failure, effect: Failure) -> bool:
        """A table's failure does not explain the dbt node that builds or tests that table."""
        if not (cause.measured_table_id and self._is_at_same_table(cause, effect)):
            return True
        is_same_news = (cause.condition, effect.condition) == (
            freshness.CONDITION,
            Condition.SOURCE_FRESHNESS,
        )
        return is_same_news or self.graph.names_change(effect, cause)

    def _follows(self, effect: Failure, cause: Failure) -> bool:
        """Whether the link is likely enough for monitors that do not group by root cause."""
        if not is_symptom(effect):
            return self.graph.names_change(effect, cause)
        # A failed test changes nothing in its own table.
        is_test = cause.condition in CHECK_CONDITIONS and cause.condition != Condition.SOURCE_FRESHNESS
        return not (is_test and effect.condition not in _LATENESS and self._is_at_same_table(cause, effect))

    def _came_first(self, cause: Failure, effect: Failure) -> bool:
        """For a cause that is reported after its effect."""
        is_named = self.graph.names_change(effect, cause)
        window = LATE_CAUSE_WINDOW if is_named or is_symptom(effect) else LATE_CAUSE_WINDOW_FOR_JOBS
        if self.opened_at[id(effect)] <= self.now - window:
            return False
        if is_named or not is_symptom(effect):
            return is_named or effect.position.ended >= cause.position.ended
        # A run may hang for long before it fails, and a job is late only some time after it has stopped.
        lag = 0 if cause.job_id and effect.job_id else MAX_SECONDS_BEFORE_CAUSE
        return effect.position.ended >= cause.position.started - lag

    def _is_at_same_table(self, first: Failure, second: Failure) -> bool:
        nodes = self.graph.nodes
        return not set(nodes.of(first, "upstream")).isdisjoint(nodes.of(second, "upstream"))

    def _by_node(self, origin: str, direction: Direction) -> dict[int, list[Failure]]:
        if (origin, direction) not in self.at_node:
            by_node = self.at_node[origin, direction] = defaultdict(list)
            for failure in self._failing(origin) if direction == "upstream" else self._active(origin):
                for node in self.graph.nodes.of(failure, _OPPOSITE[direction]):
                    by_node[node].append(failure)
        return self.at_node[origin, direction]

    def _failing(self, origin: str) -> list[Failure]:
        return [*self._active(origin), *self.new.get(origin, ())]

    def _active(self, origin: str) -> list[Failure]:
        found = {}
        for alert, _, _, active in self.open_alerts.failures_of(origin):
            if active.severity > WARNING and (failure := self.graph.failures.get(active.failure_id)):
                found[id(failure)] = failure
                self.opened_at[id(failure)] = max(
                    alert.opened_at, self.opened_at.get(id(failure), alert.opened_at)
                )
        return list(found.values())


class _ParentRuns:
    """Links failures in runs that started each other, such as an Airflow task and its dbt run."""

    def __init__(self, failing: Iterable[Failure], graph: FailureGraph) -> None:
        self.parents, self.last_tries = graph.parents, graph.last_tries
        # Both are keyed by a job's id and the source's id for a run of it.
        self.in_run: dict[tuple[str, str], list[Failure]] = defaultdict(list)
        self.children: dict[tuple[str, str], list[tuple[Failure, str]]] = defaultdict(list)  # with the task
        for failure in failing:
            self.in_run[failure.origin, failure.run_source_id].append(failure)
            if parent := self.parents.get(failure.run_id):
                self.children[str(parent.job_id), parent.run_source_id].append((failure, parent.task))

    def find_related(self, failure: Failure) -> Related:
        children = self._children_that_explain(failure)
        if not (parent := self.parents.get(failure.run_id)):
            return Related(children=children) if children else UNRELATED
        explained = frozenset(
            str(other.id)
            for other in self.in_run.get((str(parent.job_id), parent.run_source_id), ())
            if name_of(failure.origin, failure.subject) in self._children_that_explain(other)
        )
        return Related(
            children=children,
            parent=str(parent.job_id),
            parent_task=parent.task,
            explained_failure_ids=explained,
        )

    def _children_that_explain(self, failure: Failure) -> frozenset[str]:
        """Returns the names of the child runs' failures that caused it.

        Another task of its run may have failed by itself. A child that is only slow explains no error, and
        nor does the child of an earlier try.
        """
        run = (failure.origin, failure.run_source_id)
        if run not in self.children:
            return frozenset()
        same_run = self.in_run.get(run, ())
        # A run that is cleared and run again keeps its id, so ignore the children of its earlier attempt.
        is_rerun = any(
            other.position.started < failure.position.started and other.run_id != failure.run_id
            for other in same_run
        )
        since = failure.position.started if is_rerun else 0
        failed = [
            (child, task)
            for child, task in self.children[run]
            if child.position.ended >= max(since, self.last_tries.get((failure.run_id, task), 0))
            and severity(child.condition) >= severity(failure.condition)
        ]
        children = {(child.origin, task) for child, task in failed}

        with_child = {task for _, task in children}
        failed_tasks = [*(other.subject for other in same_run), *failure.failed_tasks, failure.subject]
        without_child = [task for task in dict.fromkeys(failed_tasks) if task and task not in with_child]
        # Each child that does not say which task started it is taken to explain one of these.
        unexplained = set(without_child[sum(not task for _, task in children) :])
        if unexplained.intersection([failure.subject, *failure.failed_tasks]):
            return frozenset()
        own_task = failure.subject if failure.subject in with_child else ""
        return frozenset(
            name_of(child.origin, child.subject)
            for child, task in failed
            if not failure.subject or task == own_task
        )


def _rank_causes_first(causes: Mapping[str, Collection[str]]) -> dict[str, int]:
    """Ranks each origin after its causes. Not `graphlib`, which refuses the cycles that lineage can have."""
    ranks: dict[str, int] = {}
    entered: set[str] = set()
    stack = list(reversed(list(causes)))
    while stack:
        origin = stack[-1]
        if origin in entered:
            ranks.setdefault(stack.pop(), len(ranks))
        else:
            entered.add(origin)
            stack += sorted(set(causes.get(origin, ())) - entered)
    return ranks


def _name_as_cause(failure: Failure) -> str:
    """A job's tasks and runs fail at the same place in the graph, and stand for each other."""
    return name_of(failure.origin, failure.subject) if _table_names(failure) else failure.origin


def _table_names(failure: Failure) -> list[str]:
    if failure.job_id is None:
        return []
    return [failure.table] if failure.table else failure.reads


def _late_job_ids(failures: Iterable[Failure]) -> set[UUID]:
    return {failure.job_id for failure in failures if failure.job_id and failure.condition in _LATENESS}


def _serious(failures: Iterable[Failure]) -> list[Failure]:
    return [failure for failure in failures if severity(failure.condition) > WARNING]
