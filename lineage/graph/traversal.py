"""Follows the graph's edges upstream or downstream, and limits the result to what a reader may see.

`reachable` finds everything, however far away, in one SQL query. `GraphReader` is for the drain: it reads a
limited part of the graph for many failures at once, and includes lineage that is not stored yet.
A reader is a user, or the audience of an alert's monitors.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple
from uuid import UUID

from django.db import connection
from django.db.models import QuerySet
from django.db.models.expressions import RawSQL

from access.models import Domain
from access.scope import Scope
from common.db.constant_queries import compile_exists
from jobs.models import Job
from jobs.owners import split_owners, without_default
from lineage.graph.edge_sets import INLET, OUTLET, EdgeSet, job_node
from lineage.models.graph import Edge, Node, NodeKind
from lineage.names import TableName
from lineage.tables import existing_tables, table_node

Direction = Literal["downstream", "upstream"]
# For each direction: the end of an edge that a walk comes from, and the end that it goes to.
EDGE_ENDS: dict[Direction, tuple[str, str]] = {
    "downstream": ("source", "target"),
    "upstream": ("target", "source"),
}
MAX_EDGES = 10_000
MAX_UNSTORED_EDGES = 50_000
# A path may cross from stored edges to unstored ones and back. Each crossing costs one query.
MAX_CROSSINGS = 3
Visibility = Callable[[Any], QuerySet]  # takes a model, and returns the rows that the reader may see


class NodeRow(NamedTuple):
    """A node's columns. Building `Node` instances would take longer than walking the graph."""

    id: int
    kind: str
    name: str
    job_id: UUID | None
    url: str
    owners: str


@dataclass
class NodesByKind:
    tables: dict[int, str] = field(default_factory=dict)  # full names, by node id
    jobs: list[Job] = field(default_factory=list)
    exposures: list[NodeRow] = field(default_factory=list)  # dbt exposures and dashboards
    assets: list[NodeRow] = field(default_factory=list)  # files, topics and datasets
    owners: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, nodes: Iterable[NodeRow], jobs: dict[UUID, Job]) -> "NodesByKind":
        """A job that is not in `jobs` is left out."""
        grouped, found_jobs, owners = cls(), {}, set()
        table, job = NodeKind.TABLE.value, NodeKind.JOB.value
        for node in nodes:
            if node.kind == table:
                grouped.tables[node.id] = node.name
            elif node.kind != job:
                is_exposure = node.kind in (NodeKind.EXPOSURE, NodeKind.DASHBOARD)
                (grouped.exposures if is_exposure else grouped.assets).append(node)
            elif node.job_id in jobs:
                found_jobs[node.job_id] = jobs[node.job_id]
                owners.update(without_default(split_owners(jobs[node.job_id].owner)))
            if node.owners:
                owners.update(node.owners.split("\n"))
        grouped.jobs, grouped.owners = list(found_jobs.values()), sorted(owners - {""})
        return grouped


class Region:
    """A part of the graph in memory, in one direction. Each layer maps a node to its neighbours."""

    def __init__(self, *layers: dict[int, list[int]]) -> None:
        self.layers, self.is_complete = layers, True

    def neighbours_of(self, node: int) -> list[int]:
        return [neighbour for layer in self.layers for neighbour in layer.get(node, ())]

    def around(self, starts: Iterable[int], limit: int) -> list[int]:
        """The start nodes, then up to `limit` nodes that can be reached from them, nearest first."""
        found = list(dict.fromkeys(starts))
        known, count = set(found), len(found)
        for node in found:
            for layer in self.layers:
                for neighbour in layer.get(node, ()):
                    if neighbour not in known:
                        if len(found) - count >= limit:
                            return found
                        known.add(neighbour)
                        found.append(neighbour)
        return found


_any_edge_is_stored = compile_exists(Edge.objects.all())


class GraphReader:
    """Reads the stored graph, together with the edge sets that `unstored` returns."""

    def __init__(self, unstored: Callable[[], list[EdgeSet]] = list) -> None:
        self._load_unstored = unstored

    @cached_property
    def is_empty(self) -> bool:
        return not (_any_edge_is_stored() or self._unstored.nodes)

    @property
    def unstored_jobs(self) -> set[UUID]:
        """The jobs whose latest lineage is not stored yet."""
        return {edge_set.job_id for edge_set in self._load_unstored() if edge_set.job_id}

    def table_nodes(self, names: Iterable[TableName]) -> dict[TableName, int]:
        return {name: node.pk for name, node in _table_nodes(names).items()}

    def region(self, starts: Collection[int], direction: Direction) -> Region:
        """Loads the edges that are nearest to the start nodes."""
        stored: dict[int, list[int]] = {}
        unstored = self._unstored.neighbours[direction]
        region, visited = Region(stored, unstored), set[int]()
        for _ in range(MAX_CROSSINGS if unstored else 1):
            frontier = [node for node in region.around(starts, MAX_EDGES) if node not in visited]
            if not frontier or not region.is_complete:
                break
            neighbours, region.is_complete = edges_from(frontier, direction, MAX_EDGES)
            stored.update(neighbours)
            visited.update(frontier, *neighbours.values())
        return region

    def describe(self, ids: Collection[int], visibility: Visibility) -> dict[int, NodeRow]:
        """The nodes that the reader may see. The caller must still filter job nodes with `visible_jobs`."""
        found = {node.id: node for node in node_rows(visibility(Node).filter(pk__in=id_list(ids)))}
        unstored = self._unstored
        if new_nodes := [unstored.nodes[pk] for pk in ids if pk in unstored.nodes]:
            named_by = {job for node in new_nodes for job in unstored.named_by.get(node.id, ())}
            allowed = set(visibility(Job).filter(pk__in=named_by).values_list("pk", flat=True))
            for node in new_nodes:
                if node.job_id or not allowed.isdisjoint(unstored.named_by.get(node.id, ())):
                    found.setdefault(node.id, node)
                if node.owners and node.id in found:
                    found[node.id] = node
        return found

    @cached_property
    def _unstored(self) -> "_UnstoredGraph":
        return _UnstoredGraph(self._load_unstored())


def id_list(ids: Iterable[int]) -> RawSQL:
    """Node ids for `__in`, written into the SQL because SQLite limits the number of parameters."""
    return RawSQL(", ".join(f"{pk:d}" for pk in ids) or "NULL", [])


def reachable(starts: Collection[int], direction: Direction) -> RawSQL:
    """A subquery for `pk__in`: the start nodes, and every node that can be reached from them."""
    return RawSQL(f"{_walk_sql(starts, direction)} SELECT id FROM reached", [])


def edges_from(
    starts: Collection[int], direction: Direction, limit: int
) -> tuple[dict[int, list[int]], bool]:
    """Returns the nearest `limit` edges as {node: neighbours}, and whether there are no more edges."""
    near, far = EDGE_ENDS[direction]
    with connection.cursor() as cursor:
        cursor.execute(
            f"{_walk_sql(starts, direction)} SELECT edge.{near}_id, edge.{far}_id "
            f"FROM (SELECT id FROM reached LIMIT {limit + len(starts):d}) AS nearest "
            f"CROSS JOIN lineage_edge AS edge WHERE edge.{near}_id = nearest.id LIMIT {limit:d}"
        )
        rows = cursor.fetchall()
    neighbours = defaultdict(list)
    for node, neighbour in rows:
        neighbours[node].append(neighbour)
    return neighbours, len(rows) < limit


@lru_cache(1024)  # A job with thousands of failures is asked for once for each.
def job_nodes(job_id: UUID, direction: Direction) -> tuple[int, int]:
    """The nodes at which a walk from a job starts. Most jobs have only one of the two."""
    return job_node(job_id), job_node(job_id, OUTLET if direction == "downstream" else INLET)


def node_limit(budget: int, searches: int) -> int:
    """How many nodes each search may visit, when several searches share a budget."""
    return max(30, min(MAX_EDGES, budget // max(1, searches)))


def domain_visibility(domain_ids: Collection[UUID | None]) -> Visibility:
    """A domain id of None stands for a monitor without a domain, which sees everything."""
    if None in domain_ids:
        return lambda model: model.objects.all()
    scope = Scope.of_domains(Domain.objects.filter(pk__in=filter(None, domain_ids)))
    return lambda model: model.objects.filter(model.in_scope(scope, "view"))


def node_rows(nodes: QuerySet) -> list[NodeRow]:
    return list(map(NodeRow._make, nodes.values_list(*NodeRow._fields)))


def visible_jobs(nodes: Iterable[NodeRow], visibility: Visibility) -> dict[UUID, Job]:
    if not (ids := {node.job_id for node in nodes if node.job_id}):
        return {}
    return visibility(Job).only("name", "environment", "owner", "last_status", "last_run_at").in_bulk(ids)


class _UnstoredGraph:
    def __init__(self, edge_sets: list[EdgeSet]) -> None:
        self.neighbours: dict[Direction, dict[int, list[int]]] = {way: defaultdict(list) for way in EDGE_ENDS}
        self.nodes: dict[int, NodeRow] = {}
        # Job ids by node. A node outside any warehouse is visible to whoever sees a job that named it.
        self.named_by: dict[int, set[UUID]] = defaultdict(set)
        room = MAX_UNSTORED_EDGES
        edge_sets = [edge_set for edge_set in edge_sets if (room := room - len(edge_set.links)) >= 0]
        tables = _table_nodes(ref.table for edge_set in edge_sets for ref in edge_set.refs if ref.table)
        for edge_set in edge_sets:
            ids = []
            for ref in edge_set.refs:
                node = tables[ref.table] if ref.table else ref.node()
                ids.append(node.pk)
                if ref.owners or node.pk not in self.nodes:
                    self.nodes[node.pk] = NodeRow(
                        node.pk, node.kind, node.name, node.job_id, node.url, ref.owners
                    )
                if edge_set.job_id and not (node.table and node.table.warehouse_id):
                    self.named_by[node.pk].add(edge_set.job_id)
            for link in edge_set.links:
                self.neighbours["downstream"][ids[link.source]].append(ids[link.target])
                self.neighbours["upstream"][ids[link.target]].append(ids[link.source])


def _walk_sql(starts: Collection[int], direction: Direction) -> str:
    near, far = EDGE_ENDS[direction]
    # UNION visits each node once, so a cycle ends. CROSS JOIN stops SQLite from scanning the edges first.
    return (
        "WITH RECURSIVE reached(id) AS (SELECT id FROM lineage_node "
        f"WHERE id IN ({id_list(starts).sql}) UNION "
        f"SELECT edge.{far}_id FROM reached CROSS JOIN lineage_edge AS edge "
        f"WHERE edge.{near}_id = reached.id)"
    )


def _table_nodes(names: Iterable[TableName]) -> dict[TableName, Node]:
    """A name that has no table yet gets a temporary node, which is never stored."""
    names = list(dict.fromkeys(names))
    nodes = {name: table_node(table) for name, table in existing_tables(names).items()}
    for name in names:
        if name not in nodes:
            nodes[name] = Node(id=Node.id_for(name.key), kind="table", name=str(name))
    return nodes
